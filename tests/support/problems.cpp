#include "support/problems.hpp"

namespace kvpress::test {

std::vector<Row> problems_in(const std::string& name, const std::string& bytes, const std::string& mode) {
  const TemporaryFolder folder;
  create_directories((folder / name).parent_path());
  write_bytes(folder / name, bytes);
  return read_problems(folder / name, mode);
}

Row problem(const json& fields, const std::string& name) { return problems_in(name, fields.dump()).at(0); }

Row trace_in(const std::string& name, const std::string& bytes) {
  const TemporaryFolder folder;
  write_bytes(folder / name, bytes);
  return read_traces(std::array{folder / name}).at(0);
}

double score(const Row& row, const std::string& reply) {
  return grade(trace_in("teacher.jsonl", row.json()), reply).value_or(-1);
}

double score(const json& answer, const std::string& task, const std::string& reply) {
  return score(problem({{"context", "c"}, {"question", "q"}, {"answer", answer}, {"task", task}}), reply);
}

std::string as_lines(const std::vector<json>& records) {
  std::string lines;
  for (const json& record : records) lines += record.dump() + "\n";
  return lines;
}

json longbench(const std::string& task, const std::string& input, const Words& answers) {
  return {{"context", "The cat is Rex."},
          {"input", input},
          {"answers", answers},
          {"dataset", task},
          {"all_classes", nullptr}};
}

}  // namespace kvpress::test
