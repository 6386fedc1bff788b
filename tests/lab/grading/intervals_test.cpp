#include "grading/intervals.hpp"

#include <catch2/catch_all.hpp>
#include <random>

using Catch::Matchers::WithinAbs;
using kvpress::detail::Interval;

namespace {

struct Answers {
  std::vector<double> scores;
  std::vector<double> others;
  std::vector<double> losses;
  std::vector<size_t> clusters;

  std::array<Interval, 3> intervals() const {
    return {kvpress::detail::score_interval(scores, clusters),
            kvpress::detail::score_change_interval(scores, others, clusters),
            kvpress::detail::mean_interval(losses, clusters)};
  }
};

constexpr std::array true_means{0.3, 0.3 - 0.5, 1.0};

/// Each question shares its context's luck with the probability `likeness`, and else has its own.
Answers simulated(const std::vector<int>& questions, double likeness, std::mt19937& random) {
  std::uniform_real_distribution<double> uniform;
  const auto draw = [&] { return std::array{uniform(random), uniform(random), uniform(random) + uniform(random)}; };
  Answers answers;
  for (size_t context = 0; context < questions.size(); ++context) {
    const auto shared = draw();
    for (int i = 0; i < questions[context]; ++i) {
      const auto luck = uniform(random) < likeness ? shared : draw();
      answers.scores.push_back(luck[0] < 0.3 ? 1 : 0);
      answers.others.push_back(luck[1] < 0.5 ? 1 : 0);
      answers.losses.push_back(luck[2]);
      answers.clusters.push_back(context);
    }
  }
  return answers;
}

}  // namespace

TEST_CASE("intervals hold the truth 95% of the time, however alike a context's questions are") {
  const std::vector<int> questions =
      GENERATE(std::vector(4, 8), std::vector(16, 8), std::vector(60, 1), std::vector{30, 1, 2, 12, 5, 5, 1, 20, 3, 8});
  const double likeness = GENERATE(0.0, 0.5, 0.8, 1.0);
  constexpr int rounds = 2000;
  std::mt19937 random(1);
  std::array<double, 3> coverage{};
  for (int round = 0; round < rounds; ++round) {
    const std::array intervals = simulated(questions, likeness, random).intervals();
    for (size_t i = 0; i < 3; ++i)
      coverage.at(i) += intervals.at(i).low <= true_means.at(i) && true_means.at(i) <= intervals.at(i).high ? 1 : 0;
  }
  for (double& share : coverage) share /= rounds;
  CAPTURE(questions, likeness, coverage);
  // Wilson's own coverage dips to about 93% at some sizes, and 2,000 rounds tell it to half a point.
  CHECK(std::ranges::min(coverage) > 0.92);
}

TEST_CASE("further questions narrow an interval where their results are independent") {
  std::mt19937 random(4);
  const auto widths = [&](int questions) {
    std::array<double, 3> sums{};
    for (int round = 0; round < 100; ++round) {
      const std::array intervals = simulated(std::vector(16, questions), 0, random).intervals();
      for (size_t i = 0; i < 3; ++i) sums.at(i) += intervals.at(i).high - intervals.at(i).low;
    }
    return sums;
  };
  const std::array few = widths(1);
  const std::array many = widths(8);
  for (size_t i = 0; i < 3; ++i) CHECK(many.at(i) < 0.6 * few.at(i));
}

TEST_CASE("asking each question again adds no evidence") {
  std::mt19937 random(2);
  for (const int contexts : {2, 3, 20}) {
    const Answers once = simulated(std::vector(contexts, 1), 0, random);
    Answers repeated;
    for (int i = 0; i < 8 * contexts; ++i) {
      for (const auto column : {&Answers::scores, &Answers::others, &Answers::losses})
        (repeated.*column).push_back((once.*column).at(i % contexts));
      repeated.clusters.push_back(i % contexts);
    }
    for (size_t i = 0; i < 3; ++i) {
      CHECK_THAT(repeated.intervals().at(i).low, WithinAbs(once.intervals().at(i).low, 1e-9));
      CHECK_THAT(repeated.intervals().at(i).high, WithinAbs(once.intervals().at(i).high, 1e-9));
    }
  }
}

TEST_CASE("one context bounds no mean, and shows no change") {
  std::mt19937 random(3);
  const auto [score, change, loss] = simulated({200}, 0, random).intervals();
  CHECK((score.high - score.low > 0.8 && change.low < 0 && change.high > 0 && !loss.is_bounded()));
}
