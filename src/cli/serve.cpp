#include <sstream>

#include "cli/flags.hpp"
#include "cli/host/process.hpp"
#include "cli/reply_stream.hpp"
#include "cli/terminal.hpp"
#include "server/server.hpp"

namespace kvpress::cli {
namespace {

/// One for each line that is not blank, or else an empty one.
std::vector<std::string> keys_in(const std::string& text) {
  std::vector<std::string> keys;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (!detail::trim(line).empty()) keys.emplace_back(detail::trim(line));
  }
  if (keys.empty()) keys.emplace_back();
  return keys;
}

class Serve {
 public:
  void add_flags(CLI::App& app) {
    model_.add_to(app);
    model_.add_chat_template_flag_to(app);
    app.add_option("--host", options_.host, "The address to listen on")->capture_default_str();
    app.add_option("--port", options_.port, "0 takes any that is free")
        ->transform(at_least(0))
        ->check(CLI::Range(0, 65535))
        ->capture_default_str();
    add_repeated(app, "--api-key", options_.api_keys,
                 "A bearer token that clients may give, once for each; by default the lines of $KVPRESS_API_KEY");
    app.add_option("--served-model-name", options_.served_model_name, "The one name that requests may give the model");
    press_.add_to(app);
    cache_.prefill_chunk = options_.engine.prefill_chunk;
    cache_.add_to(app);
    add_size_flag(app, "--cache-limit", options_.engine.cache_limit,
                  "For all answers and prefixes in memory; 4GiB by default");
    CLI::Option* const folder =
        app.add_option("--cache-dir", options_.engine.prefix_folder, "A folder for the prefixes that leave memory");
    add_size_flag(app, "--cache-dir-limit", options_.engine.prefix_folder_bytes, "For that folder; 16GiB by default")
        ->needs(folder);
    add_count(app, "--batch-size", options_.engine.batch_size, 1, "The answers that run at once");
    add_count(app, "--max-queue", options_.max_queue, 0, "The answers that may wait; more get the status 429");
    app.add_flag("--enable-thinking", options_.enable_thinking,
                 "Let a reasoning model think first, unless a request says not");
  }

  void run() {
    if (const char* const keys = std::getenv("KVPRESS_API_KEY"); keys != nullptr && options_.api_keys.empty())
      options_.api_keys = keys_in(keys);
    if (std::ranges::any_of(options_.api_keys, &std::string::empty))
      throw InputError("--api-key or KVPRESS_API_KEY is empty, which would let everyone in");
    if (options_.host.empty()) throw InputError("--host is empty; give 0.0.0.0 to listen on all addresses");
    detail::share_one_heap();
    const AnyPress press = press_.make();
    const Pipeline pipeline = model_.load_pipeline();
    options_.press = bind_press(press, pipeline.model());
    options_.plugins = press_.plugins.files;
    options_.session = cache_.options().session;
    options_.engine.prefill_chunk = cache_.prefill_chunk;
    options_.engine.prefix_bytes = options_.engine.cache_limit;
    options_.engine.on_warning = [](const std::string& message) { note("warning: " + message); };
    options_.log = note;
    options_.should_stop = [] { return CaughtSignals::peek() != 0; };
    options_.on_idle = detail::return_free_memory;

    const CaughtSignals signals;
#ifdef KVPRESS_HAS_SERVER
    server::serve(pipeline, options_);
#else
    throw Error("this kvpress has no server, as it was built without cpp-httplib, prometheus-cpp or OpenSSL");
#endif
  }

 private:
  ModelFlags model_;
  PressFlags press_;
  CacheFlags cache_;
  server::ServerOptions options_{.engine = {.cache_limit = int64_t{4} << 30}};
};

}  // namespace

void add_serve(CLI::App& program) {
  add_command<Serve>(program, "serve", "Answer OpenAI's API, and keep documents and chats warm in compressed caches");
}

}  // namespace kvpress::cli
