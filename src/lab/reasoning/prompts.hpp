#pragma once

#include <kvpress/reasoning/files.hpp>

#include "data/records.hpp"

namespace kvpress::detail {

/// `wanted` if it is given, else by the record's fields, else by the file's name, else math.
std::string choose_mode(const std::string& wanted, const Record& record, const std::filesystem::path& file);

/// read_problems(), for the records of `file`. A run that `resumes` has already read them in the plain way, in
/// which it goes on, so it refuses none as ambiguous.
std::vector<reasoning::Row> problems_of(std::vector<Record> records, const std::filesystem::path& file,
                                        const std::string& mode, bool resumes = false);

bool has_problem(const Record& record);
std::string make_prompt(const std::string& mode, const Record& record);
/// Null if there is none.
Json reference_answer(const std::string& mode, const Record& record);

}  // namespace kvpress::detail
