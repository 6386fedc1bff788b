#include "session/grouped_rows.hpp"

#include <bit>
#include <cstring>
#include <kvpress/core/safetensors.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

template <class Number>
Number number_at(const uint8_t* place) {
  Number number{};
  std::memcpy(&number, place, sizeof(number));
  return number;
}

/// One channel, as docs/contributing/formats.md describes the row.
float grouped_channel(const uint8_t* row, RowFormat format, int64_t channel) {
  if (format.type == RowType::int8) {
    const int64_t scales = (format.dim + 63) / 64;
    return number_at<float>(row + channel / 64 * 4) * static_cast<float>(number_at<int8_t>(row + 4 * scales + channel));
  }
  const auto bfloat16_at = [&](int64_t offset) {
    return std::bit_cast<float>(uint32_t{number_at<uint16_t>(row + offset)} << 16);
  };
  const int64_t group = channel / 32;
  const uint8_t pair = row[4 * ((format.dim + 31) / 32) + 16 * group + channel % 16];
  const int code = channel % 32 < 16 ? pair % 16 : pair / 16;
  return bfloat16_at(4 * group) * static_cast<float>(code) + bfloat16_at(4 * group + 2);
}

at::Tensor unpacked_by_hand(const at::Tensor& rows, RowFormat format) {
  std::vector<float> channels;
  for (int64_t row = 0; row < rows.size(0); ++row) {
    for (int64_t channel = 0; channel < format.dim; ++channel)
      channels.push_back(grouped_channel(rows[row].const_data_ptr<uint8_t>(), format, channel));
  }
  return at::tensor(channels).view({rows.size(0), format.dim});
}

Session load_with_press(const std::filesystem::path& file, const Model& model) {
  return Session::load(file, model.info(), [](const std::string& spec) { return make_press(spec); });
}

std::filesystem::path stored_cache(const std::string& name) {
  return source_dir() / "tests/fixtures/formats" / (name + ".safetensors");
}

}  // namespace

TEST_CASE("grouped rows of any width unpack as their layout is documented") {
  const auto [type, dim, bytes] = GENERATE(table<RowType, int64_t, int64_t>({{RowType::int8, 7, 20},
                                                                             {RowType::int8, 80, 88},
                                                                             {RowType::int8, 128, 136},
                                                                             {RowType::int4, 7, 20},
                                                                             {RowType::int4, 80, 60},
                                                                             {RowType::int4, 128, 80}}));
  const RowFormat format{type, dim};
  REQUIRE(kvpress::detail::grouped_row_bytes(format) == bytes);
  at::manual_seed(0);
  const at::Tensor rows = at::randint(256, {GENERATE(0, 1, 9), bytes}, at::kByte);
  const bool is_int8 = type == RowType::int8;
  const int64_t terms = is_int8 ? (dim + 63) / 64 : (dim + 31) / 32 * 2;
  const at::Tensor headers = at::randn({rows.size(0), terms}).to(is_int8 ? at::kFloat : at::kBFloat16).view(at::kByte);
  rows.narrow(1, 0, headers.size(1)).copy_(headers);
  CHECK(kvpress::detail::unpack_grouped_rows(rows, format).equal(unpacked_by_hand(rows, format)));
}

TEST_CASE("a cache with grouped rows opens with their values as plain rows") {
  const std::string name = GENERATE("cache-v1", "cache-v2", "cache-v3-grouped", "conversation-v2");
  const at::ScalarType type = GENERATE(at::kFloat, at::kBFloat16);
  CAPTURE(name, type);
  const Model& model = tiny("qwen3", type).model();
  const TemporaryFolder folder;
  load_with_press(stored_cache(name), model).save(folder / "cache");
  const Safetensors plain = read_safetensors(folder / "cache");
  int compared = 0;
  for (const auto& [key, rows] : read_safetensors(stored_cache(name)).tensors) {
    if (rows.scalar_type() != at::kByte) continue;
    const bool is_first_version = name == "cache-v1";
    const std::string own = is_first_version ? std::string(key).insert(key.rfind('.'), ".parts.0") : key;
    const RowFormat format{is_first_version ? RowType::int8 : RowType::int4, model.info()->head_dim};
    CHECK(plain.tensors.at(own).equal(unpacked_by_hand(rows, format).to(type)));
    ++compared;
  }
  CHECK(compared >= 6);
}

TEST_CASE("after grouped rows a cache quantizes its new entries, and does not round the old ones again") {
  const Model& model = tiny().model();
  const Session old = load_with_press(stored_cache(GENERATE("cache-v2", "cache-v3-grouped")), model);
  const Session longer = continued(model, old.fork(), 200).session;
  const TemporaryFolder folder;
  longer.save(folder / "cache");
  const json saved = json::parse(read_safetensors(folder / "cache").metadata.at("session"));
  for (const json& layer : saved["layers"]) {
    REQUIRE(!layer["rounded"].empty());
    CHECK(layer["rounded"][0]["type"] == "int4");
    CHECK(layer["rounded"][0]["first"] == old.tokens_seen());
  }
  CHECK(continued(model, load_with_press(folder / "cache", model), 5).logprobs ==
        continued(model, longer.fork(), 5).logprobs);
}
