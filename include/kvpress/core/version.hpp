#pragma once

#define KVPRESS_VERSION "0.11.0"
