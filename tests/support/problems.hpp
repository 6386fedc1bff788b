#pragma once

#include "support/models.hpp"
#include "support/program.hpp"

// Data sets, read and graded as the teacher reads them and `score` grades them.
namespace kvpress::test {

using namespace reasoning;

std::vector<Row> problems_in(const std::string& name, const std::string& bytes, const std::string& mode = "");
Row problem(const json& fields, const std::string& name = "data.jsonl");
Row trace_in(const std::string& name, const std::string& bytes);

/// By way of the teacher's file, as `score` gets it. -1 if the row is not graded.
double score(const Row& row, const std::string& reply);
double score(const json& answer, const std::string& task, const std::string& reply);

std::string as_lines(const std::vector<json>& records);
json longbench(const std::string& task, const std::string& input, const Words& answers);

}  // namespace kvpress::test
