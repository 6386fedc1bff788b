#include <kvpress/core/safetensors.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

std::string with_header(const std::string& header, size_t data_bytes) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), 8) + header + std::string(data_bytes, '\0');
}

}  // namespace

TEST_CASE("safetensors files keep their tensors and metadata") {
  const TemporaryFolder folder;
  const Safetensors written{{{"bytes", at::arange(3, at::kByte)},
                             {"strided", at::randn({3, 5}).to(at::kBFloat16).t()},
                             {"empty", at::zeros({0, 4})},
                             {"scalar", at::scalar_tensor(7, at::kLong)}},
                            {{"note", "é\n"}}};
  write_safetensors(folder / "new/file", written);
  const Safetensors read = read_safetensors(folder / "new/file");
  CHECK(read.metadata == written.metadata);
  for (const auto& [name, tensor] : written.tensors) CHECK(read.tensors.at(name).equal(tensor));

  const std::string whole = read_bytes(folder / "new/file");
  for (size_t size = 0; size < whole.size(); ++size) {
    write_bytes(folder / "cut", whole.substr(0, size));
    CHECK_REFUSED(read_safetensors(folder / "cut"), "cut short");
  }
}

TEST_CASE("unsound safetensors files are refused with the cause") {
  const auto tensor = [](const std::string& type, const std::string& shape, const std::string& offsets) {
    return fmt::format(R"({{"dtype": "{}", "shape": {}, "data_offsets": {}}})", type, shape, offsets);
  };
  const std::string four = tensor("F32", "[1]", "[0, 4]");
  const TemporaryFolder folder;
  for (const auto& [bytes, cause] : std::vector<std::pair<std::string, std::string>>{
           {with_header(R"({"a": )" + tensor("F32", "[2]", "[0, 4]") + "}", 4), "do not fit the shape"},
           {with_header(R"({"a": )" + tensor("F32", "[4294967296, 4294967296, 0]", "[0, 0]") + "}", 0), "too large"},
           {with_header(R"({"a": )" + tensor("F32", "[-1]", "[0, 4]") + "}", 4), "whole number"},
           {with_header(R"({"a": )" + tensor("F4", "[1]", "[0, 4]") + "}", 4), "not supported"},
           {with_header(R"({"a": )" + four + R"(, "b": )" + four + "}", 4), "overlap"},
           {with_header(R"({"a": )" + four + "}", 9), "after its last tensor"},
           {with_header(std::string(100'000, '['), 0), "nested deeper"},
           {with_header("[]", 0), "not an object"},
           {"version https://git-lfs.github.com/spec/v1", "Git LFS"},
           {"\x80\x04\x95 a pickle", "pickle"}}) {
    write_bytes(folder / "file", bytes);
    CHECK_REFUSED(read_safetensors(folder / "file"), cause);
  }
}

TEST_CASE("shifting rotated vectors equals rotating afresh, under YaRN and partial rotary too") {
  for (const Rope& rope : {Rope::standard(16, 1e4), Rope(Rope::standard(12, 1e4).frequencies(), 1.3)}) {
    const at::Tensor vectors = at::randn({2, 9, 16});
    const at::Tensor from = at::arange(9) * 7;
    const at::Tensor to = at::arange(9) + 3;
    CHECK(max_difference(rope.shift(rope.rotate(vectors, from), to - from), rope.rotate(vectors, to)) < 1e-4);
  }
}
