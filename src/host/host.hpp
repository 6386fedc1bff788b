#pragma once

// All that the program uses of this room.
#include "host/diagnosis.hpp"
#include "host/downloader.hpp"
#include "host/process.hpp"
