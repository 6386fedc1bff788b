#pragma once

#define KVPRESS_VERSION "0.2.0"
