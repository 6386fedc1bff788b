#pragma once

#include <kvpress/engine/generation.hpp>

namespace kvpress::detail {

/// Steps an engine of its own until the request ends. `on_text` gets the text piece by piece.
Answer run_to_end(const Model& model, GenerationRequest request,
                  const std::function<void(std::string_view)>& on_text = {});

}  // namespace kvpress::detail
