#pragma once

// The released path of this header.
#include <kvpress/engine/generation.hpp>
