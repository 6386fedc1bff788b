#pragma once

#define KVPRESS_VERSION "0.6.0"
