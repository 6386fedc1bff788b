#include "cli/flags.hpp"

#include <fmt/ranges.h>
#include <unistd.h>

#include <charconv>

#include "cli/host/downloader.hpp"
#include "cli/host/process.hpp"
#include "cli/terminal.hpp"
#include "core/fail.hpp"
#include "ops/type_names.hpp"

namespace kvpress::cli {
namespace {

std::vector<std::string> type_names(bool may_be_quantized) {
  std::vector<std::string> names{"auto"};
  for (const detail::NamedType& type : detail::named_types) {
    if (may_be_quantized || type.float_type) names.emplace_back(type.name);
  }
  return names;
}

CLI::Validator is_cache_type() {
  const std::string names = fmt::to_string(fmt::join(type_names(/*may_be_quantized=*/true), ", "));
  return {[names](const std::string& text) {
            if (text == "auto" || detail::cache_type_named(text)) return std::string();
            return fmt::format("expected {}, or the bits of keys and values as in k4v2, but got {:?}", names, text);
          },
          fmt::format("{{{}, k4v2, ...}}", names)};
}

/// Such as 1000000, 512MiB or 1.5 GB.
int64_t parse_size(const std::string& flag, const std::string& text) {
  const std::map<std::string, double> units{{"", 1},         {"b", 1},       {"kb", 1e3},     {"mb", 1e6},
                                            {"gb", 1e9},     {"tb", 1e12},   {"kib", 0x1p10}, {"mib", 0x1p20},
                                            {"gib", 0x1p30}, {"tib", 0x1p40}};
  double number = 0;
  const char* const end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, number);
  const auto unit = units.find(CLI::detail::to_lower(CLI::detail::trim_copy({parsed.ptr, end})));
  if (unit == units.end() || !(number * unit->second >= 1 && number * unit->second <= 0x1p60)) {
    detail::fail("{} must be a number of bytes above 0, or one with a unit such as 512MiB or 2GB, but got {:?}", flag,
                 text);
  }
  return static_cast<int64_t>(number * unit->second);
}

/// With the client that kvpress was built with, and standard error for its progress.
detail::Downloader downloader() {
  return {.preferred_client = KVPRESS_HF_PROGRAM,
          .terminal = isatty(STDERR_FILENO) != 0 ? std::optional(STDERR_FILENO) : std::nullopt,
          .note = note};
}

void add_chunk_flag(CLI::App& app, int64_t& chunk) {
  add_count(app, "--prefill-chunk", chunk, 0, "Compress after every N tokens of context; 0 for one pass");
}

}  // namespace

CLI::Validator at_least(int64_t lowest) {
  return {[lowest](std::string& text) {
            int32_t value = 0;
            const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
            if (error != std::errc() || end != text.data() + text.size() || value < lowest) {
              return fmt::format("expected a whole number from {} to 2^31 - 1, but got {:?}", lowest, text);
            }
            text = std::to_string(value);  // CLI11 would read a leading zero as octal.
            return std::string();
          },
          ""};
}

void add_count(CLI::App& app, const std::string& name, int64_t& count, int64_t lowest, const std::string& help) {
  app.add_option(name, count, help)->transform(at_least(lowest))->capture_default_str();
}

void add_repeated(CLI::App& app, const std::string& name, std::vector<std::string>& values, const std::string& help) {
  app.add_option_function<std::string>(
         name, [&values](const std::string& value) { values.push_back(value); }, help)
      ->trigger_on_parse();
}

CLI::Option* add_size_flag(CLI::App& app, const std::string& name, int64_t& bytes, const std::string& help) {
  const auto read = [name, &bytes](const std::string& text) { bytes = parse_size(name, text); };
  return app.add_option_function<std::string>(name, read, help)->type_name("SIZE");
}

void add_sampling_flags(CLI::App& app, GenerateOptions& options) {
  app.add_option("--temperature", options.temperature, "0 is greedy")->capture_default_str();
  app.add_option("--top-p", options.top_p, "Sample from the likeliest tokens that make up this share")
      ->capture_default_str();
  app.add_option("--top-k", options.top_k, "Sample from this many tokens; 0 for all")->capture_default_str();
  app.add_option("--repetition-penalty", options.repetition_penalty, "On the tokens of the prompt and the answer")
      ->capture_default_str();
  app.add_option("--seed", options.seed, "For sampling and for random presses")->capture_default_str();
}

void add_encoding_flag(CLI::App& app, std::string& encoding) {
  app.add_option("--encoding", encoding,
                 "Of input files that are not UTF-8 and have no mark, such as windows-1252 or utf-16le");
}

std::string read_input(const std::string& file, const std::string& encoding) {
  if (file != "-") return read_text_file(file, encoding);
  std::string bytes;
  std::vector<char> block(1 << 16);
  while (const size_t count = std::fread(block.data(), 1, block.size(), stdin)) {
    if (bytes.append(block.data(), count).size() > size_t{4} << 30)
      detail::fail("standard input is over the limit of 4 GiB");
  }
  if (std::ferror(stdin) != 0) detail::fail("cannot read standard input");
  return decode_text(bytes, "standard input", encoding);
}

void add_keep_prompt_flag(CLI::App& app, bool& keep_prompt) {
  app.add_flag("--keep-prompt", keep_prompt, "Keep the prompt whole, on top of a decoding press's budget");
}

void RankFlags::add_to(CLI::App& app) {
  app.add_option("--rank", rank, "By default from torchrun, MPI or Slurm")->transform(at_least(0));
  app.add_option("--world-size", world_size, "Likewise")->transform(at_least(1));
  app.add_option("--local-rank", local_rank, "Likewise; it picks the GPU")->transform(at_least(0));
}

detail::RunSetup RankFlags::settle(ModelFlags& model, const PluginFlags& plugins) const {
  detail::Rank own = detail::Rank::from_environment();
  if (world_size > 1 && !rank && own.world_size == 1) detail::fail("--world-size needs --rank");
  if (rank && own.world_size == 1) own.local_rank = *rank;
  own = {rank.value_or(own.rank), world_size.value_or(own.world_size), local_rank.value_or(own.local_rank),
         own.local_size};
  if (own.rank >= own.world_size) detail::fail("rank {} is outside a world of size {}", own.rank, own.world_size);
  model.setup.rank = own;
  model.setup.plugins = plugins.files;
  model.may_spread = own.world_size == 1 || (own.local_size == 1 && !rank);
  parse_device(model.device_map.empty() ? model.device : model.device_map);
  return model.setup;
}

void ModelFlags::add_to(CLI::App& app) {
  app.add_option("--model,--model-name", setup.model, "A checkpoint's folder, a GGUF file or a Hugging Face name")
      ->required(setup.model.empty())
      ->capture_default_str();
  app.add_option("--dtype", setup.dtype, "Of the weights and the cache; auto is the checkpoint's")
      ->check(CLI::IsMember(type_names(/*may_be_quantized=*/false)))
      ->capture_default_str();
  app.add_option("--weights", setup.weights, "Quantize the weights as they load")
      ->check(CLI::IsMember({"int8", "int4"}));
  CLI::Option* const single = app.add_option("--device", device, "auto, cpu, cuda or cuda:N")->capture_default_str();
  app.add_option("--device-map", device_map, "auto spreads the layers over all GPUs; else as --device")
      ->excludes(single);
  app.add_option("--threads", threads, "CPU threads; by default one for each core")->check(CLI::Range(1, 4096));
}

void ModelFlags::add_chat_template_flag_to(CLI::App& app) {
  app.add_option("--chat-template", setup.prompts.chat_template,
                 "A Jinja or JSON file to use in place of the model's own template");
}

void ModelFlags::add_prompt_flags_to(CLI::App& app) {
  add_chat_template_flag_to(app);
  const auto add = [&](const char* flag, bool as_text, const char* help) {
    const auto choose = [this, as_text](int64_t count) {
      setup.prompts.control_tokens_as_text = (count > 0) == as_text;  // The count of --flag=false is negative.
      setup.names_control_tokens = true;
    };
    return app.add_flag_function(flag, choose, help);
  };
  CLI::Option* const allow = add("--allow-control-tokens", false,
                                 "Read the likes of <|im_end|> in documents, questions and data as those tokens");
  add("--control-tokens-as-text", true, "Read them as ordinary text: the default, but a run that resumes keeps its own")
      ->excludes(allow);
}

ModelOptions ModelFlags::apply() const {
  detail::set_threads(threads, setup.rank.local_size);
  ModelOptions options{.devices = {parse_device(device_map.empty() ? device : device_map, setup.rank.local_rank)}};
  if (device_map == "auto" && may_spread && cuda_devices().size() > 1) options.devices = cuda_devices();
  options.dtype = detail::float_type_named(setup.dtype);
  if (!setup.weights.empty()) options.weights = setup.weights == "int8" ? WeightFormat::int8 : WeightFormat::int4;
  return options;
}

Model ModelFlags::load_model() const {
  return downloader().retry([&] { return Model::load(setup.model, apply()); });
}

Model ModelFlags::random_model() const { return Model::with_random_weights(setup.model, apply()); }

Pipeline ModelFlags::load_pipeline() const {
  return downloader().retry([&] { return Pipeline::load(setup.model, apply(), setup.prompts); });
}

detail::Driver ModelFlags::driver() const {
  const auto begin_work = [](const std::string& label) -> detail::CountedProgress {
    return [bar = std::make_shared<ProgressBar>(label)](int64_t done, int64_t total) { bar->update(done, total); };
  };
  return {.load_pipeline = [this] { return load_pipeline(); },
          .bind = bind_press,
          .begin_work = begin_work,
          .note = note,
          .warn = warn};
}

void CacheFlags::add_to(CLI::App& app) {
  app.add_option("--cache-dtype", type, "auto is --dtype; k4v2 has keys of 4 bits and values of 2")
      ->check(is_cache_type())
      ->capture_default_str();
  add_chunk_flag(app, prefill_chunk);
}

CompressOptions CacheFlags::options() const {
  CompressOptions result{.prefill_chunk = prefill_chunk};
  result.session = detail::with_cache_type(result.session, detail::cache_type_named(type));
  return result;
}

void add_cache_sweep_flags(CLI::App& app, std::vector<std::string>& types, int64_t& prefill_chunk) {
  app.add_option("--cache-dtype", types, "One or more types; auto is --dtype")
      ->delimiter(',')
      ->check(is_cache_type())
      ->default_str("auto");
  add_chunk_flag(app, prefill_chunk);
}

void PluginFlags::add_to(CLI::App& app) {
  add_repeated(app, "--plugin,--plugins", files, "A shared library with more presses");
}

Registry PluginFlags::registry() const {
  Registry presses = builtin_presses();
  for (const std::string& file : std::set(files.begin(), files.end())) presses.load_plugin(file);
  return presses;
}

void PressFlags::add_to(CLI::App& app) {
  app.add_option("--press", spec, "A spec such as 'adakv(snapkv)'; see `kvpress presses`");
  CLI::Option* const by_ratio = app.add_option("--compression-ratio", ratio, "The fraction to remove, in [0, 1)");
  app.add_option("--budget", count, "The entries to keep per head")->transform(at_least(1))->excludes(by_ratio);
  plugins.add_to(app);
}

AnyPress PressFlags::make() const {
  std::optional<Budget> budget;
  if (ratio) budget = Budget::ratio(*ratio);
  if (count) budget = Budget::count(*count);
  if (budget && spec.empty()) warn("there is no --press, so nothing is compressed");
  return plugins.registry().make(spec.empty() ? "none" : spec, budget);
}

void SweepFlags::add_to(CLI::App& app) {
  app.add_option("--press", specs, "One or more specs; see `kvpress presses`");
  CLI::Option* const by_ratio =
      app.add_option("--compression-ratio", ratios, "One or more fractions to remove")->delimiter(',');
  app.add_option("--budget", counts, "One or more counts to keep per head")
      ->delimiter(',')
      ->transform(at_least(1))
      ->excludes(by_ratio);
  plugins.add_to(app);
}

std::vector<detail::SweepPoint> SweepFlags::make() const {
  return detail::make_sweep(plugins.registry(), specs, ratios, counts, warn);
}

AnyPress bind_press(const AnyPress& press, const Model& model) {
  return downloader().retry([&] { return press.bound_to(model.info()); });
}

}  // namespace kvpress::cli
