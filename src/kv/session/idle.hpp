#pragma once

#include <kvpress/session/session.hpp>

// A press that evicts nothing looks like one that loses nothing, so the user is told.
namespace kvpress::detail {

/// For a press that acts on the context alone.
void warn_if_context_untouched(Session& session);
/// For one that acts on the question or while decoding.
void warn_if_answer_untouched(Session& session);

}  // namespace kvpress::detail
