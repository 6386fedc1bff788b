#pragma once

#include "core/json.hpp"

// The settings that eval, teacher and student store with their results: the flags' values, and under "digests" the
// contents of the files that the flags name. A setting that is absent equals one that is null, false or empty, so a
// new flag with such a default leaves older results valid.
namespace kvpress::detail {

/// One setting with both its values, for an error message.
std::string was_and_is(const std::string& key, const Json& stored, const Json& wanted);

/// As they read back from a file: with invalid UTF-8, as in a path, replaced.
inline Json as_stored(const OrderedJson& settings) { return Json::parse(dump(settings)); }

/// The flags that shape the results. It leaves out those that only say where a file is, if its contents are checked.
Json deciding_flags(const Json& settings);

/// Names the digests that both objects have, with different values. Empty if there are none.
std::string changed_digests(const Json& stored, const Json& wanted);

/// For the digests of one press: names an asset that another has taken the place of, as a default one does when the
/// model is renamed. Empty if there is none.
std::string replaced_asset(const Json& stored, const Json& wanted);

/// Why results that were made under `stored` cannot be continued under `wanted`. Empty if they can.
std::string settings_difference(const Json& stored, const Json& wanted);

/// A warning for results that were stored without digests.
std::string unverified_warning(const std::filesystem::path& results);

}  // namespace kvpress::detail
