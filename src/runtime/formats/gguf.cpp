#include "formats/gguf.hpp"

#include <fcntl.h>

#include <array>
#include <bit>
#include <cstring>
#include <fstream>
#include <set>

#include "core/fail.hpp"
#include "core/files.hpp"

namespace kvpress::detail {
namespace {

constexpr std::string_view gguf_magic = "GGUF";
constexpr uint64_t max_gguf_header_bytes = uint64_t{256} << 20;
constexpr uint64_t max_gguf_entries = 1 << 16;  ///< Of keys, and of tensors
constexpr uint64_t max_gguf_values = 1 << 23;   ///< In all lists together
constexpr int max_gguf_depth = 4;
constexpr uint64_t max_gguf_numbers = uint64_t{1} << 40;  ///< In one tensor

/// By their numbers.
constexpr std::array gguf_type_names{
    "F32",        "F16",        "Q4_0",       "Q4_1",  "Q4_2",     "Q4_3",     "Q5_0",     "Q5_1",    "Q8_0",
    "Q8_1",       "Q2_K",       "Q3_K",       "Q4_K",  "Q5_K",     "Q6_K",     "Q8_K",     "IQ2_XXS", "IQ2_XS",
    "IQ3_XXS",    "IQ1_S",      "IQ4_NL",     "IQ3_S", "IQ2_S",    "IQ4_XS",   "I8",       "I16",     "I32",
    "I64",        "F64",        "IQ1_M",      "BF16",  "Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "TQ1_0",   "TQ2_0",
    "IQ4_NL_4_4", "IQ4_NL_4_8", "IQ4_NL_8_8", "MXFP4", "NVFP4",    "Q1_0",     "Q2_0",     "F8_E4M3"};

/// A row is a series of blocks, each of so many numbers in so many bytes.
struct GgufBlock {
  GgufType type;
  uint64_t numbers;
  uint64_t bytes;
};

constexpr std::array<GgufBlock, 9> gguf_blocks{{{GgufType::f32, 1, 4},
                                                {GgufType::f16, 1, 2},
                                                {GgufType::bf16, 1, 2},
                                                {GgufType::q8_0, 32, 34},
                                                {GgufType::q4_0, 32, 18},
                                                {GgufType::q5_0, 32, 22},
                                                {GgufType::q4_k, 256, 144},
                                                {GgufType::q5_k, 256, 176},
                                                {GgufType::q6_k, 256, 210}}};

enum class GgufValue : uint32_t { u8, i8, u16, i16, u32, i32, f32, flag, text, list, u64, i64, f64 };

struct ListedTensor {
  GgufTensor tensor;
  uint64_t offset = 0;  ///< From the start of the data
  uint64_t size = 0;
};

/// Reads a file's header from its start.
class GgufHeader {
 public:
  GgufHeader(std::string_view file, const std::string& source) : file_(file), source_(source) {}

  uint64_t position() const { return position_; }

  void check_version() {
    refuse_git_lfs_pointer(file_, source_);
    if (!file_.starts_with(gguf_magic))
      fail("{} is not a GGUF file; a model is that, or a checkpoint's folder", source_);
    take(gguf_magic.size());
    const auto version = number<uint32_t>();
    if (version != 0 && version % (1 << 24) == 0) fail("{} is big-endian, which is not supported", source_);
    if (version != 2 && version != 3) fail("{} is of GGUF version {}; supported are 2 and 3", source_, version);
  }

  uint64_t count_of(std::string_view what) {
    const auto count = number<uint64_t>();
    if (count > max_gguf_entries) fail("{} has {} {}, over the limit of {}", source_, count, what, max_gguf_entries);
    return count;
  }

  void read_entry(Json& metadata) {
    const std::string key = name();
    if (!metadata.emplace(key, value(number<GgufValue>(), 0)).second) refuse("is there twice");
  }

  ListedTensor read_tensor() {
    ListedTensor listed{.tensor = {.name = name()}};
    const auto dimensions = number<uint32_t>();
    if (dimensions < 1 || dimensions > 4) refuse(fmt::format("has {} dimensions, and not 1 to 4", dimensions));
    uint64_t numbers = 1;
    for (uint32_t i = 0; i < dimensions; ++i) {
      const auto size = number<uint64_t>();
      if (size == 0 || size > max_gguf_numbers / numbers) refuse("is empty or too large");
      numbers *= size;
      listed.tensor.shape.insert(listed.tensor.shape.begin(), static_cast<int64_t>(size));
    }
    const GgufBlock block = block_of(number<uint32_t>());
    if (listed.tensor.shape.back() % block.numbers != 0) refuse("has rows that end inside a block");
    listed.tensor.type = block.type;
    listed.size = numbers / block.numbers * block.bytes;
    listed.offset = number<uint64_t>();
    return listed;
  }

 private:
  [[noreturn]] void refuse(std::string_view reason) const { fail("{}: {:?} {}", source_, name_, reason); }

  std::string_view take(uint64_t size) {
    if (size > file_.size() - position_)
      fail("{} is cut short or damaged inside its header, at byte {}", source_, position_);
    if (size > max_gguf_header_bytes - position_) fail("{} has a header over the limit of 256 MiB", source_);
    position_ += size;
    return file_.substr(position_ - size, size);
  }

  template <class Number>
  Number number() {
    Number result{};
    const std::string_view bytes = take(sizeof(Number));
    std::memcpy(&result, bytes.data(), bytes.size());
    return result;
  }

  std::string text() { return std::string(take(number<uint64_t>())); }

  /// Errors refer to it from now on.
  const std::string& name() {
    const uint64_t start = position_;
    name_ = text();
    if (name_.size() > 1024) fail("{} has a name of more than 1,024 bytes at byte {}", source_, start);
    return name_;
  }

  Json list(int depth) {
    const auto type = number<GgufValue>();
    const auto count = number<uint64_t>();
    if (depth >= max_gguf_depth) refuse(fmt::format("has lists more than {} deep", max_gguf_depth));
    if (count > max_gguf_values - values_) refuse(fmt::format("takes the lists past {} values", max_gguf_values));
    values_ += count;
    Json items = Json::array();
    for (uint64_t i = 0; i < count; ++i) items.push_back(value(type, depth + 1));
    return items;
  }

  Json value(GgufValue type, int depth) {
    switch (type) {
      case GgufValue::u8:
        return number<uint8_t>();
      case GgufValue::i8:
        return number<int8_t>();
      case GgufValue::u16:
        return number<uint16_t>();
      case GgufValue::i16:
        return number<int16_t>();
      case GgufValue::u32:
        return number<uint32_t>();
      case GgufValue::i32:
        return number<int32_t>();
      case GgufValue::u64:
        return number<uint64_t>();
      case GgufValue::i64:
        return number<int64_t>();
      case GgufValue::f32:
        return number<float>();
      case GgufValue::f64:
        return number<double>();
      case GgufValue::flag:
        return number<uint8_t>() != 0;
      case GgufValue::text:
        return text();
      case GgufValue::list:
        return list(depth);
    }
    refuse(fmt::format("has a value of the unknown type {}", static_cast<uint32_t>(type)));
  }

  GgufBlock block_of(uint32_t type) const {
    for (const GgufBlock& block : gguf_blocks) {
      if (static_cast<uint32_t>(block.type) == type) return block;
    }
    refuse(
        fmt::format("is of type {}; supported are F32, F16, BF16, Q8_0, Q4_0, Q5_0, Q4_K, Q5_K and Q6_K, which are all "
                    "that a Q4_K_M or Q8_0 file holds",
                    type < gguf_type_names.size() ? gguf_type_names[type] : std::to_string(type)));
  }

  std::string_view file_;
  const std::string& source_;
  uint64_t position_ = 0;
  uint64_t values_ = 0;
  std::string name_;
};

/// Gives each tensor its bytes in `data`.
std::vector<GgufTensor> place_tensors(std::vector<ListedTensor> listed, std::span<char> data, uint64_t alignment,
                                      const std::string& source) {
  std::ranges::stable_sort(listed, {}, &ListedTensor::offset);
  std::vector<GgufTensor> tensors;
  std::set<std::string> names;
  uint64_t free_from = 0;
  for (auto& [tensor, offset, size] : listed) {
    if (!names.insert(tensor.name).second) fail("{}: {:?} is there twice", source, tensor.name);
    if (offset < free_from || offset % alignment != 0)
      fail("{}: {:?} overlaps another tensor or is not aligned", source, tensor.name);
    if (offset > data.size() || size > data.size() - offset)
      fail("{}: {:?} lies beyond the end of the file, which is cut short", source, tensor.name);
    free_from = offset + size;
    tensor.bytes = data.subspan(offset, size);
    tensors.push_back(std::move(tensor));
  }
  return tensors;
}

}  // namespace

Gguf::Gguf(const std::filesystem::path& file) : source_(file.string()) {
  const File input(file, O_RDONLY | O_NONBLOCK);
  const auto size = static_cast<uint64_t>(input.size());
  if (size == 0) fail("{} is empty", source_);
  mapping_ = input.map(size);

  GgufHeader header({mapping_.get(), size}, source_);
  header.check_version();
  std::vector<ListedTensor> listed(header.count_of("tensors"));
  for (uint64_t keys = header.count_of("keys"); keys > 0; --keys) header.read_entry(metadata_);
  if (const Field parts = (*this)["split.count"]; parts && parts.integer(0) > 1)
    fail("{} is one of {} parts; `llama-gguf-split --merge` joins them", source_, parts.integer(0));
  for (ListedTensor& tensor : listed) tensor = header.read_tensor();

  const Field stated = (*this)["general.alignment"];
  const uint64_t alignment = stated ? stated.integer(8) : 32;
  if (!std::has_single_bit(alignment)) stated.refuse("must be a power of two");
  const uint64_t start = std::min(size, (header.position() + alignment - 1) / alignment * alignment);
  tensors_ = place_tensors(std::move(listed), std::span(mapping_.get(), size).subspan(start), alignment, source_);
}

bool Gguf::is_at(const std::filesystem::path& path) {
  if (std::error_code error; !is_regular_file(path, error)) return false;
  std::string start(gguf_magic.size(), '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start == gguf_magic;
}

}  // namespace kvpress::detail
