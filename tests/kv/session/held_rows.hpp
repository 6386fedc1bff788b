#pragma once

#include <kvpress/core/safetensors.hpp>
#include <kvpress/ops/rows.hpp>

#include "support/models.hpp"

namespace kvpress::test {

/// What a layer holds for each token, read from its saved file as docs/contributing/formats.md describes it.
struct HeldRows {
  at::Tensor keys;        ///< [tokens, heads, dim], float64; 0 where there is no entry
  at::Tensor values;      ///< Likewise
  at::Tensor is_there;    ///< [tokens, heads, 1], bool
  at::Tensor is_rounded;  ///< Likewise
  size_t rounded_parts = 0;
};

inline at::Tensor hadamard_matrix(int64_t dim) {
  at::Tensor matrix = at::ones({1, 1}, at::kDouble);
  while (matrix.size(0) < dim) matrix = at::cat({at::cat({matrix, matrix}, 1), at::cat({matrix, -matrix}, 1)});
  return matrix / std::sqrt(dim);
}

inline HeldRows held_rows(const Session& session, size_t layer = 0) {
  const TemporaryFolder folder;
  session.save(folder / "cache");
  const Safetensors file = read_safetensors(folder / "cache");
  const json saved = json::parse(file.metadata.at("session"))["layers"][layer];
  const int64_t dim = session.model()->head_dim;
  const at::Tensor zeros = at::zeros({session.tokens_seen(), session.model()->kv_heads, dim}, at::kDouble);
  const at::Tensor none = zeros.narrow(2, 0, 1) != 0;
  HeldRows held{zeros.clone(), zeros.clone(), none.clone(), none.clone(), saved["rounded"].size()};
  const std::map<std::string, RowType> types{
      {"int8", RowType::int8}, {"int4", RowType::int4}, {"int3", RowType::int3}, {"int2", RowType::int2}};

  for (const std::string kind : {"parts", "rounded"}) {
    for (size_t index = 0; index < saved[kind].size(); ++index) {
      const json& part = saved[kind][index];
      const auto by_head = [&](const char* plane, int64_t head) {
        const at::Tensor& all = file.tensors.at(fmt::format("layers.{}.{}.{}.{}", layer, kind, index, plane));
        return all.split_with_sizes(part["lengths"].get<std::vector<int64_t>>())[head];
      };
      for (int64_t head = 0; head < zeros.size(1); ++head) {
        const at::Tensor positions = by_head("positions", head).to(at::kLong);
        if (positions.numel() == 0) continue;
        at::Tensor keys = by_head("keys", head);
        at::Tensor values = by_head("values", head);
        if (kind == "rounded") {
          const at::Tensor calibration =
              file.tensors.at(fmt::format("layers.{}.calibrations.{}", layer, part["calibration"].get<int>()))[head];
          const auto turned_back = [&](const at::Tensor& rows, const json& type) {
            const RowFormat format{types.at(type.get<std::string>()), dim};
            return ops::decode_rows(rows, format).to(at::kDouble).mm(hadamard_matrix(dim));
          };
          keys = turned_back(keys, part["type"]) / calibration[1] + calibration[0];
          values = turned_back(values, part["value_type"]) + calibration[2];
          held.is_rounded.select(1, head).index_fill_(0, positions, true);
        }
        held.keys.select(1, head).index_copy_(0, positions, keys.to(at::kDouble));
        held.values.select(1, head).index_copy_(0, positions, values.to(at::kDouble));
        held.is_there.select(1, head).index_fill_(0, positions, true);
      }
    }
  }
  return held;
}

}  // namespace kvpress::test
