#pragma once

#define KVPRESS_VERSION "0.1.0"
