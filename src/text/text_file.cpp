#include <unicode/ucnv.h>
#include <unicode/ucsdet.h>

#include <algorithm>
#include <array>
#include <kvpress/text/text_file.hpp>
#include <map>
#include <span>

#include "core/fail.hpp"
#include "core/files.hpp"

namespace kvpress {
namespace {

using detail::fail;

constexpr std::string_view advice = "save the file as UTF-8, or name its encoding with --encoding";
constexpr std::string_view unrecognised = "not Unicode that could be recognised";

/// UTF-8 or UTF-16, by ICU's detector. It judges UTF-16 by some 30 bytes, so it is asked about each such piece.
std::string unmarked_encoding(std::string_view start) {
  constexpr size_t piece_bytes = 32;
  constexpr int32_t no_evidence = 10;  // What any bytes score as UTF-16
  UErrorCode status = U_ZERO_ERROR;
  const icu::LocalUCharsetDetectorPointer detector(ucsdet_open(&status));
  std::map<std::string, int32_t> evidence{{"UTF-8", no_evidence}, {"UTF-16LE", 0}, {"UTF-16BE", 0}};
  for (size_t at = 0; at < start.size(); at += piece_bytes) {
    const std::string_view piece = start.substr(at, piece_bytes);
    ucsdet_setText(detector.getAlias(), piece.data(), static_cast<int32_t>(piece.size()), &status);
    int32_t count = 0;
    const UCharsetMatch** const matches = ucsdet_detectAll(detector.getAlias(), &count, &status);
    for (const UCharsetMatch* const match : std::span(matches, count)) {
      const auto entry = evidence.find(ucsdet_getName(match, &status));
      if (entry != evidence.end()) entry->second += ucsdet_getConfidence(match, &status) - no_evidence;
    }
  }
  return std::ranges::max_element(evidence, {}, [](const auto& entry) { return entry.second; })->first;
}

/// Empty without a mark of UTF-8, UTF-16 or UTF-32. ICU knows other marks too, but plain text may start like those.
std::string marked_encoding(std::string_view start) {
  UErrorCode status = U_ZERO_ERROR;
  const char* const found =
      ucnv_detectUnicodeSignature(start.data(), static_cast<int32_t>(start.size()), nullptr, &status);
  const std::string name = found == nullptr ? "" : found;
  return name == "UTF-8" || name.starts_with("UTF-16") || name.starts_with("UTF-32") ? name : "";
}

std::string to_utf8(std::string_view bytes, const std::string& named, std::string_view source) {
  const std::string_view start = bytes.substr(0, 4096);
  const std::string marked = marked_encoding(start);
  const std::string& stated = marked.empty() ? named : marked;
  const std::string encoding = stated.empty() ? unmarked_encoding(start) : stated;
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
    // A guess at UTF-16 that fails says nothing of the file's encoding or its lines.
    if (stated.empty() && encoding != "UTF-8") fail("{} is {}; {}", source, unrecognised, advice);
    const std::string cause = status == U_TRUNCATED_CHAR_FOUND ? ", as the text ends inside a character"
                              : stated.empty()                 ? fmt::format(", so it is {}", unrecognised)
                                                               : "";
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
    fail("{}, line {}: a NUL byte, so this is not a text file; or else {}", source,
         std::count(text.begin(), nul, '\n') + 1, advice);
  }
  return text;
}

std::string decode_text(std::string_view bytes, std::string_view source) { return decode_text(bytes, source, ""); }

std::string read_text_file(const std::filesystem::path& file, const std::string& encoding) {
  return decode_text(detail::read_bytes(file, int64_t{4} << 30), file.string(), encoding);
}

std::string read_text_file(const std::filesystem::path& file) { return read_text_file(file, ""); }

}  // namespace kvpress
