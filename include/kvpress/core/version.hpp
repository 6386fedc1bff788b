#pragma once

#define KVPRESS_VERSION "0.8.0"
