#pragma once

#define KVPRESS_VERSION "0.9.0"
