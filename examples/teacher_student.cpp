// The whole teacher/student pipeline in one process: traces, then each method's answers from them, then the scores.
#include <iostream>
#include <kvpress/kvpress.hpp>

namespace reasoning = kvpress::reasoning;

int main(int argc, char** argv) try {
  if (argc != 5) throw kvpress::InputError("usage: teacher_student MODEL PROBLEMS MEM_LEN TEACHER_TOKENS");
  const std::vector<reasoning::Row> problems = reasoning::read_problems(argv[2]);
  const auto pipeline = kvpress::Pipeline::load(argv[1]);

  reasoning::TeacherOptions teacher;
  teacher.generate.max_new_tokens = std::stoll(argv[4]);
  std::vector<reasoning::Row> traces;
  run_teacher(pipeline, problems, teacher,
              [&](const reasoning::Row& row, auto /*warnings*/) { traces.push_back(row); });

  for (const char* method : {"full", "no_trace", "tail", "snapkv", "streamingllm", "tova", "knorm", "lagkv", "chunkkv",
                             "adakv", "pyramidkv"}) {
    reasoning::StudentOptions student{reasoning::Method::make(kvpress::builtin_presses(), method, std::stoll(argv[3]))};
    student.generate.max_new_tokens = std::min(student.generate.max_new_tokens, teacher.generate.max_new_tokens);
    double right = 0;
    run_student(pipeline, traces, student, [&](const reasoning::Row& row, auto /*warnings*/) {
      right += grade(row, row.student_text).value_or(0);
    });
    std::cout << method << ": " << right << " of " << traces.size() << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
