# The libraries that a wheel carries. It has no LibTorch, whose headers would hide those of Python's torch.
name: kvpress-wheel
channels:
  - conda-forge
  - nodefaults
dependencies:
  - fmt=12.1
  - nlohmann_json=3.12
  - cli11=2.7
  - pcre2=10.47
  - libutf8proc=2.11
  # Later builds need a newer libstdc++ than GCC 12's, and by the time that we load, Python has loaded the system's.
  - icu=75
  - libhwy=1.4
  - zlib=1.3
  - cpp-httplib=0.43
  - prometheus-cpp=1.3
  - openssl=3.6
  - patchelf
