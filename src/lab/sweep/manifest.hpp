#pragma once

#include "store/driver.hpp"
#include "sweep/sample_source.hpp"

// An evaluation's settings.json: all that the lines of its folder depend on.
namespace kvpress::detail {

/// One press at one budget in one type of cache. By default, the uncompressed model.
struct Variant {
  /// Outcomes that were measured alike have the same, also if their press was typed in two ways.
  using Key = std::tuple<std::string, std::string, bool, int64_t>;

  std::string press = "uncompressed";  ///< As the user gave it
  std::string spec = "uncompressed";
  std::optional<double> compression_ratio;
  std::optional<int64_t> budget;
  std::string cache_dtype = "auto";
  int64_t revision = 0;                          ///< Of the press, with all inside it
  bool earlier_quantizer = false;                ///< See upgrade.hpp.
  OrderedJson settings = OrderedJson::object();  ///< Beyond the sweep's: its files, and the machine that ran it

  /// From a line, or from an entry of the list of presses.
  static Key key_in(const Field& entry);
  Key key() const { return {spec, cache_dtype, earlier_quantizer, revision}; }
  bool is_of_earlier_method() const;
  bool is_unverified() const;
  /// Without the settings.
  OrderedJson json() const;
};

struct Manifest {
  OrderedJson settings;
  std::vector<Variant> variants;

  /// Throws unless this goes on from the `stored` one of `folder`. `samples` and `text` are as for samples_digest().
  void resume(const std::filesystem::path& folder, const Json& stored, std::span<const Sample> samples,
              std::string_view text);
  /// Takes in the stored variants that have outcomes, and throws if those are stale. `count` says on how many of the
  /// `samples` a variant has.
  void keep_earlier(const std::filesystem::path& folder, const Json& stored, size_t samples,
                    const std::function<size_t(const Variant&)>& count);
  OrderedJson json() const;
};

/// `text` is what the samples were cut from, if any. `references` chooses which form of those counts.
std::string samples_digest(std::span<const Sample> samples, std::string_view text,
                           std::vector<std::string> Sample::* references = &Sample::answers);

/// Where `setup` and `source` leave open how samples are made and read, a folder that has some decides, so that it can
/// resume.
void take_stored_choices(const std::filesystem::path& folder, RunSetup& setup, SampleSource& source,
                         const Notify& note);

}  // namespace kvpress::detail
