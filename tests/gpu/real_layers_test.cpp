// SmolLM2's first layers have real sinks, outliers and uneven heads, and are small enough to take anywhere.
#include <cstdlib>
#include <kvpress/ops/kernels.hpp>

#include "support/models.hpp"

using namespace kvpress;
using namespace kvpress::test;

namespace {

/// The folder that KVPRESS_CUT_MODEL names, or else one that is cut into `scratch`.
std::filesystem::path cut_model(const TemporaryFolder& scratch, const std::filesystem::path& text) {
  if (const char* const given = std::getenv("KVPRESS_CUT_MODEL")) return given;
  const std::string command = fmt::format("python3 '{}' '{}' '{}' '{}'", (source_dir() / "tools/cut_model.py").string(),
                                          real_model_folder().string(), text.string(), scratch.path().string());
  REQUIRE(std::system(command.c_str()) == 0);  // NOLINT(bugprone-command-processor): the paths are our own.
  return scratch.path();
}

/// The mean KL divergence between two sets of logits, [tokens, vocab].
double divergence(const at::Tensor& exact, const at::Tensor& other) {
  const at::Tensor reference = exact.log_softmax(1);
  return (reference.exp() * (reference - other.log_softmax(1))).sum(1).mean().item<double>();
}

struct Findings {
  KeptTokens kept;
  double loss;  ///< Over the reader's logits
  double expected_loss;
};

/// The model on one device, with the document that it reads.
struct Reader {
  Pipeline pipeline;
  std::string document;
  at::Tensor logits = logits_on(pipeline.compress(document));

  /// Of a question that quotes the document
  at::Tensor logits_on(const Context& context) const {
    GenerationRequest request = pipeline.request(context.fork(), "\n\nIs this true? " + document.substr(1500, 900));
    return pipeline.model().forward(request.session, request.question, Phase::question, Logits::all);
  }

  Findings findings_under(const char* press) const {
    const Context small = pipeline.compress(document, make_press(press));
    CHECK_THAT(small.session.warnings(), Catch::Matchers::IsEmpty());
    return {small.session.kept(), divergence(logits, logits_on(small)),
            small.session.choices().at(0).expected_kl.value()};
  }
};

double share_in_both(const KeptTokens& one, const KeptTokens& other) {
  std::vector<int32_t> in_both;
  size_t all = 0;
  for (size_t layer = 0; layer < one.size(); ++layer) {
    for (size_t head = 0; head < one[layer].size(); ++head) {
      std::ranges::set_intersection(one[layer][head], other[layer][head], std::back_inserter(in_both));
      all += one[layer][head].size();
    }
  }
  return static_cast<double>(in_both.size()) / static_cast<double>(all);
}

}  // namespace

TEST_CASE("on real layers, a GPU has the CPU's logits, and auto keeps the same entries at the same loss", "[auto]") {
  const std::filesystem::path text = source_dir() / "examples/data/handbook.txt";
  const TemporaryFolder scratch;
  const std::filesystem::path model = cut_model(scratch, text);
  const Reader gpu{Pipeline::load(model, {at::kBFloat16, {device()}}), read_text_file(text)};
  const Reader cpu{Pipeline::load(model, {at::kBFloat16, {at::kCPU}}), read_text_file(text)};
  const double logit_error = relative_error(gpu.logits, cpu.logits);
  CHECK(logit_error < 0x1p-6);
  // A GPU rounds its activations and logits to bfloat16, and the CPU does not. A loss compares two such results.
  const double rounding = 2 * divergence(cpu.logits, gpu.logits);
  for (const char* const press : {"auto(shrink=8)", "auto(shrink=20)"}) {
    CAPTURE(press);
    const Findings got = gpu.findings_under(press);
    const Findings expected = cpu.findings_under(press);
    const double same_entries = share_in_both(expected.kept, got.kept);
    fmt::print(
        "{}: logits off by {:.4f}, and {:.4f} of the entries the same. Loss {:.5f} against {:.5f}, and in the exam "
        "{:.5f} against {:.5f}; rounding explains {:.5f}\n",
        press, logit_error, same_entries, got.loss, expected.loss, got.expected_loss, expected.expected_loss, rounding);
    // Rounds of pruning magnify any rounding, so the CPU's own twins keep some other entries too.
    const double twins_differ = [&] {
      const ops::KernelScope twins(ops::Kernels::reference);
      return 1 - share_in_both(expected.kept, cpu.pipeline.compress(cpu.document, make_press(press)).session.kept());
    }();
    CAPTURE(twins_differ);
    CHECK(same_entries > 0.95 - twins_differ);
    CHECK(got.loss < 1.25 * (expected.loss + rounding));
    CHECK(got.expected_loss < 2 * (expected.expected_loss + rounding));  // Each device's exam has its own answers.
  }
}
