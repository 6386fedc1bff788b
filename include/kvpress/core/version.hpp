#pragma once

#define KVPRESS_VERSION "0.7.0"
