#include <kvpress/presses/adakv.hpp>
#include <kvpress/presses/attention_matching.hpp>
#include <kvpress/presses/auto.hpp>
#include <kvpress/presses/block.hpp>
#include <kvpress/presses/builtin.hpp>
#include <kvpress/presses/cam.hpp>
#include <kvpress/presses/cap.hpp>
#include <kvpress/presses/chunk.hpp>
#include <kvpress/presses/chunkkv.hpp>
#include <kvpress/presses/compactor.hpp>
#include <kvpress/presses/composed.hpp>
#include <kvpress/presses/critical_kv.hpp>
#include <kvpress/presses/cur.hpp>
#include <kvpress/presses/decoding.hpp>
#include <kvpress/presses/dms.hpp>
#include <kvpress/presses/duo_attention.hpp>
#include <kvpress/presses/entropy_gated_chunkkv.hpp>
#include <kvpress/presses/expected_attention.hpp>
#include <kvpress/presses/fastkvzip.hpp>
#include <kvpress/presses/filtering.hpp>
#include <kvpress/presses/finch.hpp>
#include <kvpress/presses/h2o.hpp>
#include <kvpress/presses/key_rerotation.hpp>
#include <kvpress/presses/keydiff.hpp>
#include <kvpress/presses/knorm.hpp>
#include <kvpress/presses/kvcompose.hpp>
#include <kvpress/presses/kvzap.hpp>
#include <kvpress/presses/kvzip.hpp>
#include <kvpress/presses/lagkv.hpp>
#include <kvpress/presses/lukv.hpp>
#include <kvpress/presses/merging.hpp>
#include <kvpress/presses/observed_attention.hpp>
#include <kvpress/presses/per_layer_compression.hpp>
#include <kvpress/presses/prefill_decoding.hpp>
#include <kvpress/presses/proactive.hpp>
#include <kvpress/presses/pyramidkv.hpp>
#include <kvpress/presses/qfilter.hpp>
#include <kvpress/presses/random.hpp>
#include <kvpress/presses/random_control.hpp>
#include <kvpress/presses/restorekv.hpp>
#include <kvpress/presses/rkv.hpp>
#include <kvpress/presses/simlayerkv.hpp>
#include <kvpress/presses/snapkv.hpp>
#include <kvpress/presses/streaming_llm.hpp>
#include <kvpress/presses/think.hpp>
#include <kvpress/presses/tova.hpp>
#include <kvpress/presses/triattention.hpp>

namespace kvpress {

const Registry& builtin_presses() {
  static const Registry registry = [] {
    Registry all;
    all.add<AdaKVPress>();
    all.add<AttentionMatchingPress>();
    all.add<AutoPress>();
    all.add<BlockPress>();
    all.add<CAMPress>();
    all.add<CapPress>();
    all.add<ChunkPress>();
    all.add<ChunkKVPress>();
    all.add<NonCausalAttnPress>();
    all.add<LeverageScorePress>();
    all.add<CompactorPress>();
    all.add<ComposedPress>();
    all.add<CriticalKVPress>();
    all.add<CriticalAdaKVPress>();
    all.add<CURPress>();
    all.add<DecodingPress>();
    all.add<CompressionRatioDecodingPress>();
    all.add<DMSPress>();
    all.add<DuoAttentionPress>();
    all.add<EntropyGatedChunkKVPress>();
    all.add<ExpectedAttentionPress>();
    all.add<ExpectedAttentionStatsPress>();
    all.add<FastKVzipPress>();
    all.add<FilteringPress>();
    all.add<UniformFilteringPress>();
    all.add<FinchPress>();
    all.add<H2OPress>();
    all.add<KeyRerotationPress>();
    all.add<KeyDiffPress>();
    all.add<KnormPress>();
    all.add<KVComposePress>();
    all.add<KVzapPress>();
    all.add<KVzipPress>();
    all.add<LagKVPress>();
    all.add<LUKVPress>();
    all.add<MergingPress>();
    all.add<ObservedAttentionPress>();
    all.add<PerLayerCompressionPress>();
    all.add<PrefillDecodingPress>();
    all.add<ProactiveCachePress>();
    all.add<PyramidKVPress>();
    all.add<QFilterPress>();
    all.add<RandomPress>();
    all.add<RandomControlPress>();
    all.add<RestoreKVPress>();
    all.add<RKVPress>();
    all.add<SimLayerKVPress>();
    all.add<SnapKVPress>();
    all.add<StreamingLLMPress>();
    all.add<ThinKPress>();
    all.add<TOVAPress>();
    all.add<TriAttentionPress>();
    return all;
  }();
  return registry;
}

AnyPress make_press(std::string_view spec, std::optional<Budget> budget) {
  return builtin_presses().make(spec, budget);
}

}  // namespace kvpress
