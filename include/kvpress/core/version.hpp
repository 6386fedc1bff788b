#pragma once

#define KVPRESS_VERSION "0.5.0"
