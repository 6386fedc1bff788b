#pragma once

#define KVPRESS_VERSION "0.10.0"
