#pragma once

#define KVPRESS_VERSION "0.3.0"
