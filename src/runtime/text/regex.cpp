#include "text/regex.hpp"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <string>

#include "core/fail.hpp"

namespace kvpress::detail {
namespace {

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 256> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

/// PCRE2's \s also matches U+180E, which is no white space to `tokenizers`.
std::string with_exact_spaces(std::string_view pattern) {
  std::string result;
  for (size_t i = 0; i < pattern.size(); ++i) {
    const std::string_view part = pattern.substr(i, pattern[i] == '\\' ? 2 : 1);
    result += part == "\\s" ? "\\p{White_Space}" : part == "\\S" ? "\\P{White_Space}" : part;
    i += part.size() - 1;
  }
  return result;
}

}  // namespace

Regex::Regex(std::string_view pattern) {
  const std::string source = with_exact_spaces(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(source.data()), source.size(),
                            PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C, &error, &offset, nullptr),
              pcre2_code_free);
  if (!code_) fail("cannot compile the pattern {:?}: {}", pattern.substr(0, 200), describe(error));
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // Where this fails, the interpreter matches.
}

Regex Regex::literal(std::string_view text) {
  std::string pattern;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    pattern += byte < 0x80 ? fmt::format("\\x{:02x}", byte) : std::string(1, c);
  }
  return Regex(pattern);
}

void Regex::split(std::string_view text, const std::function<void(std::string_view, bool)>& take) const {
  const std::unique_ptr<pcre2_match_data, void (*)(pcre2_match_data*)> data(pcre2_match_data_create(1, nullptr),
                                                                            pcre2_match_data_free);
  const auto match = [&](size_t from, uint32_t flags) {
    return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), from,
                       PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY | flags, data.get(), nullptr);
  };
  size_t done = 0;
  while (done < text.size()) {
    int status = match(done, 0);
    if (status == PCRE2_ERROR_JIT_STACKLIMIT) status = match(done, PCRE2_NO_JIT);
    if (status == PCRE2_ERROR_NOMATCH) break;
    if (status < 0) fail("the tokenizer's pattern cannot split this text: {}", describe(status));
    const PCRE2_SIZE* const bounds = pcre2_get_ovector_pointer(data.get());
    if (bounds[0] > done) take(text.substr(done, bounds[0] - done), false);
    take(text.substr(bounds[0], bounds[1] - bounds[0]), true);
    done = bounds[1];
  }
  if (done < text.size()) take(text.substr(done), false);
}

}  // namespace kvpress::detail
