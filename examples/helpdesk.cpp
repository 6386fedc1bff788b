// A help desk that answers from a handbook.
#include <iostream>
#include <kvpress/kvpress.hpp>

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: helpdesk MODEL HANDBOOK FOLDER\n";
    return 2;
  }
  const auto pipeline = kvpress::Pipeline::load(argv[1]);
  const std::filesystem::path folder = argv[3];

  // Compress the handbook once, behind a system prompt that no press evicts, in a cache that never passes 48 MiB.
  const auto press = kvpress::make_press("kvzip", kvpress::Budget::ratio(0.5));
  const kvpress::CompressOptions options{.session = {.cache_limit = 48 << 20},
                                         .prefill_chunk = 1024,
                                         .system = "You are the help desk of a weather station. Answer briefly.",
                                         .answer_tokens = 24};
  pipeline.compress(kvpress::read_text_file(argv[2]), press, options).save(folder / "handbook.safetensors");

  // Later, add a notice that must stay word for word. The handbook stays as it is.
  kvpress::Context context = pipeline.load_context(folder / "handbook.safetensors");
  context.session.set_cache_limit(options.session.cache_limit);
  pipeline.add_documents(context, {{.text = "\nNotice: the radio code for this week is 4711.\n", .protect = true}},
                         options);

  // Answer several people at once. They all share the context's memory.
  const kvpress::AnswerOptions brief{.generate = {.max_new_tokens = 24, .stop = {"\n"}}};
  kvpress::Engine engine(pipeline.model(), {.cache_limit = 256 << 20});
  for (const char* question : {"\nWhat is the cat called?", "\nWhat is the radio code?"})
    engine.submit(pipeline.request(context.fork(), question, brief));
  while (!engine.is_idle()) {
    for (const kvpress::Event& event : engine.step()) {
      if (const auto* done = std::get_if<kvpress::Event::Finished>(&event.what))
        std::cout << event.request << ": " << done->answer.text << '\n';
      if (const auto* failed = std::get_if<kvpress::Event::Failed>(&event.what))
        std::cout << event.request << " failed: " << failed->message << '\n';
    }
  }

  // One of them stays for a chat, and breaks off the first reply.
  auto chat = kvpress::Conversation::from_context(pipeline, context);
  std::stop_source enough;
  const kvpress::Answer broken_off = chat.say(
      "\nTell me about the island.",
      {.generate = {.cancel = enough.get_token()}, .on_text = [&](std::string_view) { enough.request_stop(); }});
  std::cout << "cancelled after: " << broken_off.text << '\n';
  chat.save(folder / "chat.safetensors");

  // The next day, the chat goes on with no new prefill.
  auto resumed = kvpress::Conversation::load(pipeline, folder / "chat.safetensors", options);
  std::cout << resumed.say("What colour is the door of the generator shed?", brief).text << '\n';

  // An answer of any length, even past the model's maximum: its prompt stays whole, and of the rest the newest tokens.
  const auto endless = kvpress::make_press("decoding(key_rerotation(streaming_llm), target_size=512)");
  const kvpress::AnswerOptions story{.generate = {.max_new_tokens = 40, .protect_prompt = true}};
  std::cout << pipeline.answer(pipeline.compress("", endless), "Tell a story about a cat.", story).text << '\n';
}
