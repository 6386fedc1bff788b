name: kvpress
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.13.0=cpu_mkl*
  - fmt=12.1
  - nlohmann_json=3.12
  - cli11=2.7
  - pcre2=10.47
  - libutf8proc=2.11
  - icu=78
  - libhwy=1.4
  - zlib=1.3
  - cpp-httplib=0.43
  - prometheus-cpp=1.3
  - openssl=3.6
  - catch2=3.16
  - benchmark=1.9
  - cmake=4.4
  - ninja=1.13
  - ccache=4.14
  - huggingface_hub=1.32
  - openai=2.29
  - pytest=9
