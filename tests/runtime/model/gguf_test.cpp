#include "support/gguf.hpp"

#include <random>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

Model load_bytes(const std::string& bytes) {
  const TemporaryFolder folder;
  write_bytes(folder / "model.gguf", bytes);
  return Model::load(folder / "model.gguf");
}

std::string word(uint32_t number) { return gguf_number(number); }
std::string long_word(uint64_t number) { return gguf_number(number); }
std::string gguf_start(uint64_t tensors, uint64_t keys) {
  return "GGUF" + word(3) + long_word(tensors) + long_word(keys);
}

/// `bytes` with one more key. `value` starts with its type.
std::string with_key(std::string bytes, std::string_view key, const std::string& value) {
  ++bytes[gguf_start(0, 0).size() - sizeof(uint64_t)];
  return bytes.insert(gguf_start(0, 0).size(), gguf_text(key) + value);
}

/// Loads `changed`, whose header differs in size from that of `original`, with a filler that keeps the tensors aligned.
Model load_changed(const std::string& original, const std::string& changed) {
  const auto filled = [&](size_t size) {
    return with_key(changed, "filler", word(8) + gguf_text(std::string(size, ' ')));
  };
  return load_bytes(filled((original.size() - filled(0).size()) % 32));
}

std::string family_bytes(std::string_view name) {
  return read_bytes(source_dir() / "tests/fixtures/oracle/families" / fmt::format("{}.gguf", name));
}

/// A file of float32 tensors with these names, sizes and offsets, and 256 bytes of data.
std::string with_tensors(const std::vector<std::tuple<std::string, uint64_t, uint64_t>>& tensors) {
  std::string bytes = gguf_start(tensors.size(), 0);
  for (const auto& [name, size, offset] : tensors)
    bytes += gguf_text(name) + word(1) + long_word(size) + word(0) + long_word(offset);
  bytes.resize((bytes.size() + 31) / 32 * 32 + 256);
  return bytes;
}

}  // namespace

TEST_CASE("a GGUF file sets the model's type and its stop tokens") {
  const std::filesystem::path families = source_dir() / "tests/fixtures/oracle/families";
  CHECK(Model::load(families / "qwen3.gguf").info()->dtype == at::kHalf);
  CHECK(Model::load(families / "granite.gguf").info()->dtype == at::kBFloat16);
  const Model mixed = Model::load(gguf_file("mixed.gguf"));
  CHECK(mixed.info()->dtype == at::kBFloat16);
  constexpr TokenId pad = 475;  // llama.cpp takes [PAD] for the end of a filled gap.
  CHECK(std::vector(mixed.stop_tokens().begin(), mixed.stop_tokens().end()) == std::vector<TokenId>{2, pad, 0});

  CHECK_NOTHROW(Model::load(families / "qwen3_moe.gguf", {.weights = WeightFormat::int4}));
  CHECK_REFUSED(Model::load(gguf_file("mixed.gguf"), {.weights = WeightFormat::int4}), "quantized already");
}

TEST_CASE("a GGUF file may state a size for each layer, if they are all the same") {
  const std::string good = family_bytes("granite");
  const auto with_heads = [&](uint32_t last) {
    const std::string key = "granite.attention.head_count_kv";
    const std::string list = word(9) + word(4) + long_word(4) + word(2) + word(2) + word(2) + word(last);
    return load_changed(good, replaced(good, key + word(4) + word(2), key + list));
  };
  CHECK(with_heads(2).info()->kv_heads == 2);
  CHECK_REFUSED(with_heads(1), "head_count_kv differs between layers");
}

TEST_CASE("YaRN's attention factor in a GGUF file changes nothing, as in llama.cpp") {
  const auto [name, architecture] =
      GENERATE(table<std::string, std::string>({{"qwen2", "qwen2"}, {"olmo3", "olmo2"}, {"ministral3", "mistral3"}}));
  const std::string good = family_bytes(name);
  const std::string stated =
      with_key(good, architecture + ".rope.scaling.yarn_attn_factor", word(6) + gguf_number(0.5F));
  const std::vector<TokenId> tokens{1, 2, 3, 4};
  CHECK(at::equal(all_logits(load_changed(good, stated), tokens), all_logits(load_bytes(good), tokens)));
}

TEST_CASE("a GGUF tensor that its family would not use is refused") {
  const auto [family, name] = GENERATE(table<std::string, std::string>({{"llama", "blk.0.attn_q_norm.weight"},
                                                                        {"llama", "blk.0.post_ffw_norm.weight"},
                                                                        {"llama", "blk.0.attn_norm.bias"},
                                                                        {"llama", "blk.0.attn_qkv.weight"},
                                                                        {"llama", "blk.0.ffn_gate_inp.weight"},
                                                                        {"llama", "rope_shifts.weight"},
                                                                        {"phi3", "blk.0.attn_q.weight"},
                                                                        {"olmo3", "blk.0.attn_norm.weight"},
                                                                        {"qwen3_moe", "blk.0.ffn_up.weight"}}));
  const std::string good = family_bytes(family);
  CHECK_REFUSED(load_changed(good, replaced(good, gguf_text("output_norm.weight"), gguf_text(name))),
                fmt::format("{:?} is not part of", name));
}

TEST_CASE("what a GGUF file holds and is not supported is refused by name") {
  const std::string good = read_bytes(gguf_file("mixed.gguf"));
  const std::string down = "blk.0.ffn_down.weight" + word(2) + long_word(512) + long_word(256);
  for (const auto& [type, name] : {std::pair(3, "Q4_1"), {11, "Q3_K"}, {23, "IQ4_XS"}, {39, "MXFP4"}, {999, "999"}}) {
    CHECK_REFUSED(load_bytes(replaced(good, down + word(12), down + word(type))),
                  fmt::format("\"blk.0.ffn_down.weight\" is of type {};", name));
  }
  CHECK_REFUSED(load_bytes(replaced(good, gguf_text("llama"), gguf_text("mamba"))), "\"mamba\", an unsupported");
  CHECK_REFUSED(load_bytes(replaced(good, "blk.0.attn_v.", "blk.0.attn_x.")), "blk.0.attn_x.weight");
  CHECK_REFUSED(load_bytes(replaced(good, "blk.0.attn_v.", "blk.1.attn_v.")), "blk.1.attn_v.weight");
  CHECK_REFUSED(load_bytes(replaced(good, "llama.block_count", "llama.block_coun_")), "llama.block_count is missing");
  const std::string width = "llama.feed_forward_length" + word(4);
  CHECK_REFUSED(load_bytes(replaced(good, width + word(512), width + word(256))),
                "blk.0.ffn_gate.weight has the shape");
  CHECK_REFUSED(load_bytes(gguf_start(0, 1) + gguf_text("split.count") + word(4) + word(3)), "one of 3 parts");
  CHECK_REFUSED(load_bytes(replaced(good, "GGUF" + word(3), "GGUF" + word(1))), "version 1");
  CHECK_REFUSED(load_bytes(replaced(good, "GGUF" + word(3), "GGUF" + word(3 << 24))), "big-endian");
  CHECK_REFUSED(Model::load(gguf_file("byte-level.gguf")), "token_embd.weight");
}

TEST_CASE("what is no GGUF file is refused with the cause") {
  CHECK_REFUSED(Model::load("folder/missing.gguf"), "there is no file folder/missing.gguf");
  CHECK_REFUSED(load_bytes(""), "is empty");
  CHECK_REFUSED(load_bytes("<!DOCTYPE html>"), "is not a GGUF file");
  CHECK_REFUSED(load_bytes("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer");
  const std::string good = read_bytes(gguf_file("mixed.gguf"));
  for (size_t size = 4; size < good.size(); size += 1 + size / 3)
    CHECK_REFUSED(load_bytes(good.substr(0, size)), "cut short");
  CHECK_REFUSED(load_bytes(good.substr(0, good.size() - 1)), "cut short");
}

TEST_CASE("a GGUF file cannot ask for more than it holds") {
  constexpr uint64_t huge = uint64_t{1} << 63;
  const std::string list_key = gguf_start(0, 1) + gguf_text("key") + word(9);
  CHECK_REFUSED(load_bytes(gguf_start(huge, 0)), "tensors, over the limit");
  CHECK_REFUSED(load_bytes(gguf_start(0, huge)), "keys, over the limit");
  CHECK_REFUSED(load_bytes(gguf_start(0, 1) + long_word(~uint64_t{0})), "cut short");
  CHECK_REFUSED(load_bytes(list_key + word(0) + long_word(huge)), "takes the lists past");
  std::string nested = list_key;
  for (int depth = 0; depth < 10'000; ++depth) nested += word(9) + long_word(1);
  CHECK_REFUSED(load_bytes(nested), "more than 4 deep");
  CHECK_REFUSED(load_bytes(gguf_start(0, 1) + gguf_text("general.alignment") + word(4) + word(0)), "general.alignment");
  CHECK_REFUSED(load_bytes(with_tensors({{"a", huge, 0}})), "too large");
  CHECK_REFUSED(load_bytes(with_tensors({{"a", 8, ~uint64_t{31}}})), "beyond the end");
  CHECK_REFUSED(load_bytes(with_tensors({{"a", 16, 0}, {"b", 8, 32}})), "overlaps");
  CHECK_REFUSED(load_bytes(with_tensors({{"a", 8, 0}, {"a", 8, 32}})), "twice");
}

TEST_CASE("a GGUF file with any byte of its header changed loads and runs, or is refused") {
  const std::string good = family_bytes("qwen3_moe");
  const size_t header_bytes = good.find("output_norm.weight") + 64;
  std::mt19937 random(0);
  int refused = 0;
  for (int trial = 0; trial < 300; ++trial) {
    std::string bytes = good;
    char& byte = bytes[random() % header_bytes];
    byte = static_cast<char>(byte ^ (1 << random() % 8));
    try {
      all_logits(load_bytes(bytes), std::vector<TokenId>{1, 2});
    } catch (const InputError&) {
      ++refused;
    }
  }
  CHECK(refused > 200);
}
