#include <ATen/ATen.h>
#include <c10/util/safe_numerics.h>
#include <fcntl.h>

#include <array>
#include <bit>
#include <cstring>
#include <kvpress/core/safetensors.hpp>

#include "core/draft.hpp"
#include "core/fail.hpp"
#include "core/files.hpp"
#include "core/json.hpp"

namespace kvpress {
namespace {

using detail::fail;
using detail::Field;

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

constexpr uint64_t max_header_bytes = 100'000'000;
constexpr size_t max_dimensions = 16;
constexpr int64_t max_extent = int64_t{1} << 48;

constexpr std::array<std::pair<std::string_view, at::ScalarType>, 10> types{{{"F64", at::kDouble},
                                                                             {"F32", at::kFloat},
                                                                             {"F16", at::kHalf},
                                                                             {"BF16", at::kBFloat16},
                                                                             {"I64", at::kLong},
                                                                             {"I32", at::kInt},
                                                                             {"I16", at::kShort},
                                                                             {"I8", at::kChar},
                                                                             {"U8", at::kByte},
                                                                             {"BOOL", at::kBool}}};

void refuse_other_formats(std::string_view bytes, const std::string& name) {
  detail::refuse_git_lfs_pointer(bytes, name);
  if (bytes.starts_with("PK\x03\x04") || bytes.starts_with("\x80")) {
    fail("{} is a pickle, which can run code when it is loaded; only safetensors files are read", name);
  }
}

struct Extent {
  int64_t begin;
  int64_t end;
  auto operator<=>(const Extent&) const = default;
};

at::Tensor read_tensor(const Field& entry, const std::shared_ptr<char>& mapping, std::span<char> data,
                       std::vector<Extent>& extents) {
  const auto* const type = std::ranges::find(types, entry["dtype"].text(), &decltype(types)::value_type::first);
  if (type == types.end()) entry["dtype"].refuse(fmt::format("is {:?}, which is not supported", entry["dtype"].text()));

  std::vector<int64_t> shape;
  uint64_t bytes = c10::elementSize(type->second);
  for (const Field& size : entry["shape"].items()) {
    shape.push_back(size.integer(0, max_extent));
    // An empty tensor's other sizes must not overflow its strides either.
    const bool overflows = c10::mul_overflows(bytes, std::max<uint64_t>(shape.back(), 1), &bytes);
    if (overflows || bytes > max_extent || shape.size() > max_dimensions) entry["shape"].refuse("is too large");
  }
  if (std::ranges::count(shape, 0) > 0) bytes = 0;

  const std::vector<Field> offsets = entry["data_offsets"].items();
  if (offsets.size() != 2) entry["data_offsets"].refuse("must hold two numbers");
  const Extent extent{offsets[0].integer(0, max_extent), offsets[1].integer(0, max_extent)};
  if (extent.end - extent.begin != static_cast<int64_t>(bytes)) entry["data_offsets"].refuse("do not fit the shape");
  if (extent.end > std::ssize(data)) entry.refuse("lies beyond the end of the file, which is cut short");
  extents.push_back(extent);

  char* const start = data.data() + extent.begin;
  if (reinterpret_cast<uintptr_t>(start) % c10::elementSize(type->second) == 0) {
    return at::from_blob(start, shape, [mapping](void*) {}, at::TensorOptions(type->second));
  }
  at::Tensor aligned = at::empty(shape, type->second);
  std::copy_n(start, bytes, static_cast<char*>(aligned.data_ptr()));
  return aligned;
}

}  // namespace

Safetensors read_safetensors(const std::filesystem::path& file) {
  const std::string name = file.string();
  const detail::File input(file, O_RDONLY | O_NONBLOCK);
  const auto size = static_cast<uint64_t>(input.size());
  uint64_t header_bytes = 0;
  if (size < sizeof header_bytes) fail("{} is cut short: it has only {} bytes", name, size);
  const std::shared_ptr<char> mapping = input.map(size);
  std::memcpy(&header_bytes, mapping.get(), sizeof header_bytes);
  if (header_bytes > std::min(max_header_bytes, size - sizeof header_bytes)) {
    if (header_bytes <= max_header_bytes) fail("{} is cut short inside its header", name);
    refuse_other_formats({mapping.get(), size}, name);
    fail("{} is not a safetensors file: its header would be over the limit of 100 MB", name);
  }
  const auto contents = std::span(mapping.get(), size).subspan(sizeof header_bytes);
  const detail::Json document = detail::parse_json({contents.data(), header_bytes}, name);
  const Field header(document, name);
  if (!header.is_object()) fail("{} is not a safetensors file: its header is not an object", name);

  Safetensors result;
  std::vector<Extent> extents;
  for (const auto& [key, value] : document.items()) {
    if (key != "__metadata__") {
      result.tensors[key] = read_tensor(header[key], mapping, contents.subspan(header_bytes), extents);
      continue;
    }
    for (const auto& entry : value.items()) result.metadata[entry.key()] = header[key][entry.key()].text();
  }
  std::ranges::sort(extents);
  int64_t covered = 0;
  for (const Extent& extent : extents) {
    if (extent.begin != covered) fail("{}: tensors overlap or leave a gap at byte {} of the data", name, covered);
    covered = extent.end;
  }
  if (covered + header_bytes != contents.size()) fail("{} has bytes after its last tensor", name);
  return result;
}

void write_safetensors(const std::filesystem::path& file, const Safetensors& contents, bool is_private) {
  std::vector<std::pair<std::string, at::Tensor>> tensors;
  for (const auto& [name, tensor] : contents.tensors) tensors.emplace_back(name, tensor.cpu().contiguous());
  // Wide types first, so that every tensor is aligned.
  std::ranges::stable_sort(tensors, std::greater(), [](const auto& entry) { return entry.second.element_size(); });

  detail::Json header = detail::Json::object();
  if (!contents.metadata.empty()) header["__metadata__"] = contents.metadata;
  std::vector<std::string_view> pieces(2);
  size_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const auto* const type = std::ranges::find(types, tensor.scalar_type(), &decltype(types)::value_type::second);
    if (type == types.end()) fail("cannot save tensor {} of type {}", name, c10::toString(tensor.scalar_type()));
    header[name] = {
        {"dtype", type->first}, {"shape", tensor.sizes().vec()}, {"data_offsets", {offset, offset + tensor.nbytes()}}};
    pieces.emplace_back(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
    offset += tensor.nbytes();
  }
  std::string text = header.dump(-1, ' ', false, detail::Json::error_handler_t::replace);
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const auto length = std::bit_cast<std::array<char, 8>>(uint64_t{text.size()});
  pieces[0] = {length.data(), length.size()};
  pieces[1] = text;
  const detail::Draft draft(file, is_private);
  for (const std::string_view piece : pieces) draft.write(piece);
  draft.publish();
}

}  // namespace kvpress
