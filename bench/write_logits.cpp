// usage: write_logits MODEL stored|int8|int4 TOKENS.safetensors LOGITS.safetensors
// Feeds each row of the int32 tensor "tokens" to a new session, and writes "logits" as [rows, tokens, vocab].
#include <ATen/ATen.h>

#include <iostream>
#include <kvpress/core/safetensors.hpp>
#include <kvpress/model/model.hpp>

using namespace kvpress;

int main(int argc, char** argv) try {
  if (argc != 5) throw InputError("usage: write_logits MODEL stored|int8|int4 TOKENS LOGITS");
  const std::map<std::string, WeightFormat> formats{
      {"stored", WeightFormat::stored}, {"int8", WeightFormat::int8}, {"int4", WeightFormat::int4}};
  const Model model = Model::load(argv[1], {.weights = formats.at(argv[2])});
  const at::Tensor tokens = read_safetensors(argv[3]).tensors.at("tokens");
  const at::Tensor logits = at::empty({tokens.size(0), tokens.size(1), model.vocab_size()});
  for (int64_t row = 0; row < tokens.size(0); ++row) {
    Session session(model.info());
    const std::span own(tokens[row].const_data_ptr<TokenId>(), tokens.size(1));
    logits[row] = model.forward(session, own, Phase::context, Logits::all);
  }
  write_safetensors(argv[4], {{{"logits", logits}}});
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
