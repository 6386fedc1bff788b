#pragma once

#include "model/decoder.hpp"
#include "model/replay.hpp"

namespace kvpress {

struct Model::Parts {
  Parts(std::filesystem::path from, detail::Decoder loaded, const ModelOptions& options)
      : folder(std::move(from)), decoder(std::move(loaded)), replayers(options.cuda_graphs) {}

  std::filesystem::path folder;
  detail::Decoder decoder;
  std::shared_ptr<const ModelInfo> info = std::make_shared<const ModelInfo>(decoder.config.info);
  mutable detail::ReplayerPool replayers;
};

}  // namespace kvpress
