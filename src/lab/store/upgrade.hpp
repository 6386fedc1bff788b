#pragma once

#include <kvpress/press/registry.hpp>

#include "data/records.hpp"

// The door for what earlier versions stored. It gives that today's form, so that no reader needs to know another.
// What cannot be made up for is marked: `unverified` results lack a digest, and those of the `earlier_quantizer` were
// rounded in a way that this program cannot repeat.
namespace kvpress::detail {

/// Whether results of this press with these `digests` leave out something that it reads: assets from the hub, or the
/// inputs of a Python scorer.
bool lacks_digests(const std::string& spec, const Json& digests);

/// Whether a press in `spec` kept other entries before results had a `revision`.
bool has_revised_press(const std::string& spec);

/// An evaluation's settings.json, with today's flags.
Json read_sweep_settings(const std::filesystem::path& folder);
/// Gives those settings their list of `presses`, and each press and line its `cache_dtype`.
void upgrade_sweep(const std::filesystem::path& folder, Json& settings, std::span<Record> lines,
                   const Registry& registry);

/// For a teacher's or a student's row whose `meta` is an object.
void upgrade_row(Record& row);

// kvpress 0.1 stored a problem's cells as they were written, nothing that only the file's path or its other rows tell,
// and no reference from `answers`. Only today's reading of the same problem shows what they stand for.

/// The `stored` fields of a problem, with those differences from the `wanted` ones made up for.
Json upgraded_input(Json stored, const Json& wanted);
/// What may have been stored for the reference `answer` of the problem `input`. All are JSON text.
std::vector<std::string> earlier_answers(const Record& input, const std::string& answer);

}  // namespace kvpress::detail
