#pragma once

#define KVPRESS_VERSION "0.4.0"
