#include <unicode/ucnv.h>

#include <algorithm>
#include <array>
#include <kvpress/text/text_file.hpp>

#include "core/fail.hpp"
#include "core/files.hpp"

namespace kvpress {
namespace {

using detail::fail;

constexpr std::string_view advice = "save the file as UTF-8, or name its encoding with --encoding";

/// Empty without a mark of UTF-8, UTF-16 or UTF-32. ICU knows other marks too, but plain text may start like those.
std::string marked_encoding(std::string_view start) {
  UErrorCode status = U_ZERO_ERROR;
  const char* const found =
      ucnv_detectUnicodeSignature(start.data(), static_cast<int32_t>(start.size()), nullptr, &status);
  const std::string name = found == nullptr ? "" : found;
  return name == "UTF-8" || name.starts_with("UTF-16") || name.starts_with("UTF-32") ? name : "";
}

std::string to_utf8(std::string_view bytes, const std::string& named, std::string_view source) {
  const std::string marked = marked_encoding(bytes.substr(0, 4));
  const std::string encoding = !marked.empty() ? marked : !named.empty() ? named : "UTF-8";
  UErrorCode status = U_ZERO_ERROR;
  const icu::LocalUConverterPointer from(ucnv_open(encoding.c_str(), &status));
  const icu::LocalUConverterPointer to(ucnv_open("UTF-8", &status));
  ucnv_setToUCallBack(from.getAlias(), UCNV_TO_U_CALLBACK_STOP, nullptr, nullptr, nullptr, &status);
  if (U_FAILURE(status)) fail("unknown encoding {:?}; names are like windows-1252, gb18030 or shift_jis", encoding);
  if (bytes.empty()) return "";

  std::string text;
  text.reserve(bytes.size());
  std::array<char, 1 << 14> block{};
  std::array<UChar, 1 << 12> pivot{};
  UChar* waiting = pivot.data();
  UChar* waiting_end = waiting;
  const char* next = bytes.data();
  do {
    status = U_ZERO_ERROR;
    char* filled = block.data();
    ucnv_convertEx(to.getAlias(), from.getAlias(), &filled, block.data() + block.size(), &next,
                   bytes.data() + bytes.size(), pivot.data(), &waiting, &waiting_end, pivot.data() + pivot.size(),
                   /*reset=*/false, /*flush=*/true, &status);
    text.append(block.data(), filled);
  } while (status == U_BUFFER_OVERFLOW_ERROR);
  if (U_FAILURE(status)) {
    const std::string_view cause = status == U_TRUNCATED_CHAR_FOUND ? ", as the text ends inside a character" : "";
    fail("{}, line {}: invalid {}{}; {}", source,
         std::ranges::count(text, '\n') + std::count(waiting, waiting_end, u'\n') + 1, encoding, cause, advice);
  }
  return text;
}

}  // namespace

std::string decode_text(std::string_view bytes, std::string_view source, const std::string& encoding) {
  std::string text = to_utf8(bytes, encoding, source);
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  if (const auto nul = std::ranges::find(text, '\0'); nul != text.end()) {
    fail(
        "{}, line {}: a NUL byte, so this is not a text file, or is UTF-16 without a mark; {}, as in --encoding "
        "utf-16le",
        source, std::count(text.begin(), nul, '\n') + 1, advice);
  }
  return text;
}

std::string read_text_file(const std::filesystem::path& file, const std::string& encoding) {
  return decode_text(detail::read_bytes(file, int64_t{4} << 30), file.string(), encoding);
}

}  // namespace kvpress
