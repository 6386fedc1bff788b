#include "engine/drive.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

std::vector<std::filesystem::path> files_in(const TemporaryFolder& folder) {
  return {std::filesystem::directory_iterator(folder.path()), {}};
}

/// Answers in an engine of its own, which then saves its prefixes.
Answer answer_with_folder(const std::filesystem::path& folder, GenerationRequest request,
                          std::vector<std::string>* warnings = nullptr) {
  EngineOptions options{.prefill_chunk = 50, .cache_limit = 1 << 30, .prefix_folder = folder};
  if (warnings != nullptr) options.on_warning = [=](const std::string& message) { warnings->push_back(message); };
  Engine engine(tiny().model(), options);
  Answer answer = answer_from(engine, std::move(request));
  engine.save_prefixes();
  return answer;
}

}  // namespace

TEST_CASE("an answer from a saved prefix equals a cold one, under every press") {
  const std::optional<RowType> type = GENERATE(std::optional<RowType>(), RowType::int4);
  for (const auto& [name, spec] : sample_specs()) {
    CAPTURE(spec, type.has_value());
    const auto request = [&, press = active_press(spec)](const std::vector<int64_t>& spans) {
      GenerationRequest with_system = request_with(press, spans, 4, {.cache_type = type});
      with_system.context[0].protect = with_system.protect_question = true;
      return with_system;
    };
    const TemporaryFolder folder;
    answer_with_folder(folder.path(), request({6, 150, 20}));
    const Answer hit = answer_with_folder(folder.path(), request({6, 150, 20, 33}));
    const Answer miss = answer_with_folder("", request({6, 150, 20, 33}));
    CHECK(hit.cached_tokens == 176);
    CHECK(hit.logprobs == miss.logprobs);
    CHECK(hit.session.kept() == miss.session.kept());
  }
}

TEST_CASE("of a chat, the end and the documents get files") {
  const TemporaryFolder folder;
  answer_with_folder(folder.path(), request_with({}, {10, 300, 20, 30, 40}, 1));
  CHECK(files_in(folder).size() == 2);
  Engine engine(tiny().model(), {.prefill_chunk = 50, .prefix_folder = folder.path()});
  for (int round = 0; round < 2; ++round) {
    CHECK(answer_from(engine, request_with({}, {10, 300, 20, 30, 40}, 1)).cached_tokens == 400);
    CHECK(answer_from(engine, request_with({}, {10, 300}, 1)).cached_tokens == 310);
    CHECK(engine.stats().prefix_folder_loads == 2);
  }
}

TEST_CASE("the files of a long prompt take a small multiple of its cache") {
  const TemporaryFolder folder;
  const Answer answer = answer_with_folder(folder.path(), request_with({}, std::vector<int64_t>(15, 256), 1));
  int64_t bytes = 0;
  for (const std::filesystem::path& file : files_in(folder)) bytes += static_cast<int64_t>(file_size(file));
  CHECK(bytes < 2 * answer.session.stats().bytes);
}

TEST_CASE("reading a prefix takes none of the bytes that answers have reserved") {
  const TemporaryFolder folder;
  for (const int64_t document : {40, 41}) answer_with_folder(folder.path(), request_with({}, {600, document}, 1));
  const int64_t token_bytes = prefilled(tiny().model(), {}, 1).stats().bytes;
  for (int64_t room = 1600; room <= 3200; room += 200) {
    CAPTURE(room);
    Engine engine(tiny().model(),
                  {.prefill_chunk = 50, .cache_limit = room * token_bytes, .prefix_folder = folder.path()});
    answer_from(engine, request_with({}, {600}, 1));
    for (const std::vector<int64_t>& spans : {std::vector<int64_t>{600}, {600, 40}, {600, 41}, {600}, {600}})
      engine.submit(request_with({}, spans, 150));
    Transcript transcript;
    REQUIRE(transcript.drain(engine).answers.size() == 5);
    for (const auto& [id, answer] : transcript.answers) CHECK(answer.tokens.size() == 150);
  }
}

TEST_CASE("a saved prefix that is damaged or another's is made again, with a warning") {
  const TemporaryFolder folder;
  const TemporaryFolder other;
  const Answer cold = answer_with_folder(folder.path(), request_with({}, {30}, 3));
  answer_with_folder(other.path(), request_with({}, {31}, 3));
  const std::filesystem::path file = files_in(folder).at(0);
  const std::string sound = read_bytes(file);
  std::string flipped = sound;
  flipped.back() ^= 1;
  for (const std::string& bytes : {std::string(), sound.substr(0, 999), flipped, read_bytes(files_in(other).at(0))}) {
    write_bytes(file, bytes);
    std::vector<std::string> warnings;
    const Answer again = answer_with_folder(folder.path(), request_with({}, {30}, 3), &warnings);
    CHECK((again.cached_tokens == 0 && warnings.size() == 1));
    check_same_answer(again, cold);
    CHECK(read_bytes(file) == sound);
  }
}

TEST_CASE("a folder that can no longer be written fails no request") {
  const TemporaryFolder parent;
  int warnings = 0;
  Engine engine(tiny().model(), {.prefix_bytes = 1,
                                 .prefix_folder = parent / "prefixes",
                                 .on_warning = [&](const std::string& /*message*/) { ++warnings; }});
  std::filesystem::remove(parent / "prefixes");
  write_bytes(parent / "prefixes", "");
  CHECK(answer_from(engine, request_with({}, {30}, 3)).tokens.size() == 3);
  CHECK(warnings == 1);
}

TEST_CASE("engines that share a folder keep it near its limit, and keep what either has used") {
  const TemporaryFolder folder;
  answer_with_folder(folder.path(), request_with({}, {20}, 1));
  const std::filesystem::path wanted = files_in(folder).at(0);
  const int64_t limit = 40 * static_cast<int64_t>(file_size(wanted));
  const EngineOptions options{
      .prefill_chunk = 50, .prefix_bytes = 1, .prefix_folder = folder.path(), .prefix_folder_bytes = limit};
  std::array engines{Engine(tiny().model(), options), Engine(tiny().model(), options)};
  for (uint64_t round = 0; round < 120; ++round) {
    GenerationRequest request = request_with({}, {}, 1);
    request.context = {{random_tokens(20, 100 + round)}};
    answer_from(engines[round % 2], std::move(request));
    if (round % 10 == 0) REQUIRE(answer_from(engines[0], request_with({}, {20}, 1)).cached_tokens == 20);
    int64_t bytes = 0;
    for (const std::filesystem::path& file : files_in(folder)) bytes += static_cast<int64_t>(file_size(file));
    REQUIRE(bytes <= limit + limit / 8);
  }
  CHECK(files_in(folder).size() >= 38);
}

TEST_CASE("a large folder is read again only once it has grown by a share") {
  const TemporaryFolder folder;
  const auto add_file = [&](int number, size_t bytes) {
    write_bytes(folder / fmt::format("{}.prefix-v1.safetensors", number), std::string(bytes, 'x'));
  };
  for (int number = 0; number < 320; ++number) add_file(number, 1);
  Engine engine(tiny().model(), {.prefix_bytes = 1, .prefix_folder = folder.path()});
  constexpr int64_t unseen_bytes = 1 << 23;
  add_file(320, unseen_bytes);
  for (int64_t saves = 1; saves <= 25; ++saves) {
    answer_from(engine, request_with({}, {saves}, 1));
    if (saves <= 15) REQUIRE(engine.stats().prefix_folder_bytes < unseen_bytes);
  }
  CHECK(engine.stats().prefix_folder_bytes > unseen_bytes);
}
