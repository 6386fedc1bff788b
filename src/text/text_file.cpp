#include <kvpress/text/text_file.hpp>
