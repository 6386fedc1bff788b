#include <iostream>
#include <kvpress/kvpress.hpp>

int main(int argc, char** argv) {
  if (argc != 3) return 2;  // usage: quickstart MODEL DOCUMENT
  const auto pipeline = kvpress::Pipeline::load(argv[1]);
  const auto press = kvpress::make_press("auto(shrink=8)");
  const auto context = pipeline.compress(kvpress::read_text_file(argv[2]), press);
  for (const char* question : {"\nWhat is the cat called?", "\nWhat colour is the door of the generator shed?"}) {
    std::cout << pipeline.answer(context, question).text << '\n';
  }
}
