#pragma once

#include <fmt/format.h>

#include <catch2/catch_test_macros.hpp>
#include <kvpress/reasoning/teacher_student.hpp>
#include <nlohmann/json.hpp>

namespace kvpress::test::replies {

using nlohmann::json;
using Pairs = std::initializer_list<std::pair<const char*, const char*>>;

using reasoning::Meta;

inline const Meta student{.role = Meta::Role::student, .hit_token_limit = false};
inline const Meta cut_student{.role = Meta::Role::student, .hit_token_limit = true};
inline const Meta teacher{.role = Meta::Role::teacher, .hit_token_limit = false};
inline const Meta cut_teacher{.role = Meta::Role::teacher, .hit_token_limit = true, .truncated = true};

/// -1 if the row is not graded, or the reply is undecided.
inline double score(const json& reference, std::string_view reply, const Meta& meta = {}, const char* mode = "math",
                    const json& input = json::object()) {
  return reasoning::grade({.mode = mode, .answer = reference.dump(), .input = input.dump(), .meta = meta}, reply)
      .value_or(-1);
}

inline std::string boxed(const std::string& answer) { return "So it is $\\boxed{" + answer + "}$."; }

/// All the letters for which the reply would be marked right.
inline std::string letters_accepted(std::string_view reply, const Meta& meta) {
  std::string accepted;
  for (const char letter : std::string_view("ABCDEFGHIJ")) {
    if (score(std::string(1, letter), reply, meta, "medxpertqa") == 1) accepted += letter;
  }
  return accepted;
}

}  // namespace kvpress::test::replies
