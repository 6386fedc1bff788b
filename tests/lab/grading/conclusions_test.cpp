// Replies that mark no answer, or more than one.
#include <random>

#include "grading/replies.hpp"

using namespace kvpress::test::replies;

namespace {

constexpr double undecided = -1;

/// Of 0 to 99, those for which the reply is right; "undecided" if it is so whatever the reference.
std::string numbers_accepted(const std::string& reply, const std::string& problem = "") {
  std::string accepted;
  int open = 0;
  for (int number = 0; number < 100; ++number) {
    const double grade = score(number, reply, student, "math", {{"problem", problem}});
    if (grade == 1) accepted += std::to_string(number);
    open += grade == undecided ? 1 : 0;
  }
  return open == 100 ? "undecided" : (open == 0 ? accepted : "depends on the reference");
}

std::string in_words(int number) {
  const std::array small{"zero",     "one",     "two",     "three",     "four",     "five",    "six",
                         "seven",    "eight",   "nine",    "ten",       "eleven",   "twelve",  "thirteen",
                         "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"};
  const std::array tens{"twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"};
  const auto rest = [&](int unit, const char* joint) {
    return number % unit > 0 ? joint + in_words(number % unit) : "";
  };
  if (number < 20) return small.at(number);
  if (number < 100) return tens.at(number / 10 - 2) + rest(10, "-");
  if (number < 1000) return in_words(number / 100) + " hundred" + rest(100, number % 2 == 0 ? " and " : " ");
  if (number < 1'000'000) return in_words(number / 1000) + " thousand" + rest(1000, " ");
  return in_words(number / 1'000'000) + " million" + rest(1'000'000, ", ");
}

}  // namespace

TEST_CASE("grading: a closing check is not the answer") {
  for (const char* const solution : {"So x = 7.", "Subtract 1 and halve.\nx = 7\n", "Solving gives 7 = x.\n\n",
                                     "Therefore, the number is **7**.\n"}) {
    for (const char* const check : {" Check: 2*7+1 = 15.",
                                    "Let's verify: 2(7) + 1 = 14 + 1 = 15, which matches.",
                                    " To check, 14 + 1 = 15.",
                                    "\n### Verification\n2*7 = 14\n14 + 1 = 15\nSo both sides are 15.",
                                    " Indeed, 2*7+1 = 15.",
                                    "\nStep 3: Check the result.\n2*7+1 = 15\nSo 15 = 15.",
                                    " 2*7+1 = 15 ✓",
                                    " (Check: 2*7+1 = 15)",
                                    " Substituting back gives 2*7+1 = 15.",
                                    " Substituting back, 7/7 + 14 = 15, as required.",
                                    " Plugging it back in gives 15, as required.",
                                    " Check: 7/1 + 8 = 15.",
                                    " We can double-check: 2*7+1 = 15. It works.",
                                    " We should check this: 2*7+1 = 15.",
                                    " Just to check, 2*7+1 = 15.",
                                    " It is easy to check that 2*7+1 = 15.",
                                    " One can verify that 2*7+1 = 15.",
                                    " You can check: 2*7+1 = 15.",
                                    " To be sure, 7*4 = 28 legs.",
                                    " Let me make sure: 2*7+1 = 15.",
                                    " After all, 7*4 = 28.",
                                    " This is because 7*4 = 28.",
                                    " This can be checked by computing 2*7+1 = 15.",
                                    " This works because 2*7+1 = 15.",
                                    " Note that 7 + 3 = 10, as the problem states.",
                                    " That is greater than 5.",
                                    " Let me know if you want the other 2 parts!"}) {
      CAPTURE(solution, check);
      CHECK(numbers_accepted(std::string(solution) + " " + check) == "7");
    }
  }
  CHECK(numbers_accepted("We find x = 7, which we can verify: 2*7+1 = 15.") == "7");
  CHECK(numbers_accepted("Therefore x = 7. Testing it, 2(7)+1 = 15.") == "7");
  CHECK(numbers_accepted("So x = 7. Then 2*7+1 = 15.") == "undecided");
  CHECK(numbers_accepted("So x = 7, since 2*7+1 = 15.") == "7");
  CHECK(numbers_accepted("So x = 7, and indeed 2*7+1 = 15.") == "7");
  CHECK(numbers_accepted("So x = 7. Then 2*7+1 = 15.", "Solve 2x + 1 = 15.") == "7");
  CHECK(numbers_accepted("So x = 7. Then 2*7+1 = 15.", "If x - 3 = 4, what is 2x + 1?") == "15");
  CHECK(numbers_accepted("So x = 7. Check: 2*7+1 = 15, not 17. So x = 8.") == "8");
  CHECK(numbers_accepted("She has 9 ducks. Let's check how many eggs that is: 9 * 5 = 45.") == "45");
  CHECK(numbers_accepted("Each costs $9. She writes a check for 9*5 = $45.") == "45");
  CHECK(numbers_accepted("So each is $9. He paid with a check, 9*5 = $45.") == "45");
  CHECK(numbers_accepted("So x = 7. We check that 7 > 0. The area of the square is 49.") == "undecided");
  const std::string cows = "So there are 7 cows. They have 7*4 = 28 legs.";
  CHECK(numbers_accepted(cows, "Some cows have 28 legs. How many cows are there?") == "7");
  CHECK(numbers_accepted(cows, "A farm has 3 cows and buys 4. How many legs have they?") == "28");
  CHECK(numbers_accepted("With 3 it fails. Check 4: 4 * 4 = 16.") == "undecided");
}

TEST_CASE("grading: a variable may stand on the right") {
  for (const char* const reply :
       {"Solving gives\n4 = x", "Subtracting, 12 = 3x, and so 4 = x.", "We have 3x = 12, so x = 4.", "12 / 3 = 4 = n",
        R"(\boxed{4 = x})", "The answer is $4 = x$."})
    CHECK(numbers_accepted(reply) == "4");
  CHECK(score("x = 4", "4 = x") == 1);
  CHECK(score("y = 4", "4 = x") == 0);
}

TEST_CASE("grading: numbers may be words") {
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    const auto number = static_cast<int>(round < 120 ? round : random() % (round % 2 == 0 ? 10'000 : 900'000'000));
    CAPTURE(in_words(number));
    CHECK(score(number, "The answer is " + in_words(number) + ".") == 1);
    CHECK(score(number + 1, "So she has " + in_words(number) + " eggs.") == 0);
    CHECK(score(in_words(number), std::to_string(number)) == 1);
  }
  for (const auto& [reference, reply] : Pairs{{"45", "Forty five"},
                                              {"-5", "It is negative five."},
                                              {"2.5", "She needs two and a half cups."},
                                              {"2.05", "It is two point zero five."},
                                              {"3/4", "The answer is three-quarters."},
                                              {"100", "She has a hundred."},
                                              {"1/2", "The answer is a half."},
                                              {"24", "She buys two dozen."},
                                              {"5", R"(\boxed{\text{five}})"},
                                              {"45", "So the two friends have 45, each one of them."},
                                              {"45", "There are 45 two-digit numbers."}}) {
    CAPTURE(reply);
    CHECK(score(reference, reply) == 1);
  }
}

TEST_CASE("grading: a number in words does not displace an answer in digits") {
  for (const std::string answer :
       {"So x = 45.", "The total is 45.", "Janet makes $45 every day.", "Answer: One pen costs $45.",
        "Therefore, one pen costs $45.", "He runs 45 meters in one week.", "She makes $45 from nine eggs."}) {
    for (const char* const remark :
         {"", " Only one solution exists.", " I solved this in two steps.", " A triangle has three sides.",
          " Tell me if you have one more question.", "\n\nSo there are two ways to see it.", " Have a good one!"}) {
      CAPTURE(answer, remark);
      CHECK(numbers_accepted(answer + remark) == "45");
    }
  }
  for (const auto& [reply, problem, accepted] : std::vector<std::array<std::string, 3>>{
           {"One pen costs $3.", "3 pens cost $9. How much is a pen?", "3"},
           {"There are two steps.\n1. Add them: 20 + 25 = 45.\n2. She has 45.", "", "45"},
           {"She has five apples left after giving away 3.", "", "5"},
           {"She needs three boxes for 36 eggs.", "How many boxes hold 36 eggs?", "3"},
           {"20 + 25 = 45. This took me two tries.", "", "45"},
           {"Answer: Twelve cookies in 3 boxes", "", "12"},
           {"The sum of 2 and 3 is five.", "", "5"},
           {"10 - 2 = 8. Each child gets four apples.", "", "4"},
           {"She had 16 eggs. Thirteen remain.", "", "13"},
           {"Sam has 9 cards. He loses some. Now he has four.", "", "4"},
           {"We get 8 slices.\n\n**Final Answer**\n\nFour slices", "", "4"},
           {"The roots are 4 and 3. So there are two solutions.", "How many solutions are there?", "2"}}) {
    CAPTURE(reply, problem);
    CHECK(numbers_accepted(reply, problem) == accepted);
  }
}

TEST_CASE("grading: a limit or an operand is not the value") {
  for (const std::string limit : {"greater than 5", "less than five", "at least 5", "at most 5", "5 or more", "over 5",
                                  "a bit under 5", "anything but 5", "> 5", "< 5", "≥ 5", "more than **5**"}) {
    for (const char* const lead : {"The answer is ", "So it is "}) {
      CAPTURE(lead, limit);
      CHECK(numbers_accepted(lead + limit + ".").empty());
      CHECK(score(5, lead + limit + ".", student, "medcalc") == 0);
    }
  }
  for (const auto& [accepted, reply] : Pairs{{"25", "The answer is five squared."},
                                             {"32", "The answer is two to the power of five."},
                                             {"7", "The answer is 5 plus 2."},
                                             {"3", "The answer is the square root of 9."},
                                             {"5", "The answer is half of 10."},
                                             {"5", "She needs at least 5 buses."},
                                             {"8", "She has 8, which is more than 5."}}) {
    CAPTURE(reply);
    CHECK(numbers_accepted(reply) == accepted);
  }
}

TEST_CASE("grading: of several values in a sentence, the grammar and the problem pick one or none") {
  for (const auto& [reply, problem, accepted] : std::vector<std::array<std::string, 3>>{
           {"He must run 6 miles per hour to maintain an average speed of 4 miles per hour.", "", "6"},
           {"To average 5 mph he must run 8 mph.", "", "8"},
           {"To reach 50 points Maria needs 12 more.", "", "12"},
           {"If he works 5 days he earns $40.", "", "40"},
           {"Divide by 3 to get 6.", "", "6"},
           {"To cover 90 miles, he needs 3 hours.", "", "3"},
           {"She has 45 eggs (9 ducks times 5).", "", "45"},
           {"It is 7, not 5.", "", "7"},
           {"Tom has 8 apples, 3 more than Ann.", "", "8"},
           {"So 12 of the 30 students passed.", "", "12"},
           {"A box costs $2 and he needs 7, so that's 2 * 7 = $14.", "He has 14 friends.", "14"},
           {"Multiply by 2 to find the total: 16 feet * 2 = 32 feet", "", "32"},
           {"So he has 3 5-dollar bills.", "", "3"},
           {"The cost of 3 books is $18.", "", "18"},
           {"She has 16 eggs - 3 eggs = 13 eggs for 2 days.", "", "13"},
           {"She buys 3 books for $18.", "", "undecided"},
           {"Answer: She buys 3 books for $18.", "", "undecided"},
           {"She buys 3 books for $18.", "What do three books cost?", "18"},
           {"She buys 3 books for $18.", "A book costs $6. What can she buy for $18?", "3"},
           {"She buys 3 books for $18.", "How many books does she buy?", "3"},
           {"She needs 3 boxes for 36 eggs.", "She has 3 dozen eggs. How many boxes does she need?", "undecided"},
           {"Ann is 5 and Bob is 7.", "", "undecided"},
           {"So she has 45 eggs. That is enough for 9 cakes.", "", "undecided"},
           {"16 eggs per day.\nShe eats 3.\nSo she has 13.", "", "undecided"}}) {
    CAPTURE(reply, problem);
    CHECK(numbers_accepted(reply, problem) == accepted);
  }
  const auto date = [](const char* truth, const char* reply) { return score(truth, reply, student, "medcalc"); };
  CHECK(date("03/07/2021", "She is due on 03/07/2021, given her period on 06/01/2020.") == 1);
  CHECK(date("06/01/2020", "She is due on 03/07/2021, given her period on 06/01/2020.") == 0);
  CHECK(date("03/07/2021", "The dates are 06/01/2020 and 03/07/2021.") == undecided);
}

TEST_CASE("grading: two candidates are undecided") {
  for (const char* const reply : {"The answer is 5 or 7.",
                                  "5 or 7",
                                  "It is either 5 or 7.",
                                  "The answer is 5, or maybe 7.",
                                  "The answer is 5, or 7.",
                                  "It could be 5. Or it could be 7.",
                                  "The answer is 5. Alternatively, it could be 7.",
                                  "So x = 5 or x = 7.",
                                  "The answer is 5 apples or 7 apples.",
                                  "She has 5. Perhaps it is 7.",
                                  "The answer is 5 (or 7).",
                                  "It is 5 dollars or 7 dollars, depending on tax.",
                                  "The answer is five or seven.",
                                  "The answer is five or 7.",
                                  "The answer is 5. Or maybe seven.",
                                  "Could be 5. Could be 7.",
                                  "The answer is 5 if we count the first, and 7 otherwise.",
                                  "The answer is 5, but 7 is equally likely.",
                                  "The answer is 5 to 7.",
                                  "The answer is 5 less than 12.",
                                  "It's 5, unless tax counts, in which case 7."}) {
    CAPTURE(reply);
    CHECK(numbers_accepted(reply) == "undecided");
  }
  CHECK(score("5, 7", "So x = 5 or x = 7.") == 1);
  CHECK(score(0.5, "The answer is 1/2 or 0.5.") == 1);
  CHECK(numbers_accepted("It is 5. Wait, no, it is 7.") == "7");
  CHECK(numbers_accepted("She picks 3 or 4 toppings, so there are 45 pizzas.") == "45");
  for (const char* const reply :
       {"The answer is A or B.", "It may be (A). Or else (B)", "It is either (A) or (B).",
        "The answer is B. Or maybe C.", "Could be B, could be C.", "The answer is B, but C is equally likely.",
        "B is correct. C is also correct.", "The answer is B. Alternatively, option C."}) {
    for (const char* const letter : {"A", "B", "C"}) CHECK(score(letter, reply, student, "medxpertqa") == undecided);
  }
  for (const char* const reply :
       {"It might be B, but the answer is C.", "The answer is C, not A or B.", "Maybe B? No. The answer is C."})
    CHECK(letters_accepted(reply, student) == "C");
}

TEST_CASE("grading: an answer must have the form that the problem asks for") {
  for (const auto& [problem, reference, right, wrong] : std::vector<std::array<std::string, 4>>{
           {"Expand the square of $x+1$.", "x^2+2x+1", "1+2x+x^2", "(1+x)^2"},
           {"Factor $x^2-1$ completely.", "(x-1)(x+1)", "(1+x)(x-1)", "-1+x^2"},
           {"Expand $(x+1)^2$.", "x^2+2x+1", "(x+1)^2 = x^2+2x+1", "x(x+2)+1"},
           {"Use the binomial theorem to expand $(x+1)^2$.", "x^2+2x+1", "(x^2+2x+1)", "(x+1)(x+1)"},
           {"Factor x^2+2x+1", "(x+1)^2", "(x+1)(x+1)", "x(x+2)+1"},
           {"Please factor $x^2+2x+1$.", "(x+1)^2", "x^2+2x+1 = (1+x)^2", "1+2x+x^2"},
           {"Factor completely x^4-1", "(x-1)(x+1)(x^2+1)", "(x^2+1)(x+1)(x-1)", "(x^2-1)(x^2+1)"},
           {"Factor $2x^2-2$.", "2(x-1)(x+1)", R"(2\cdot(x+1)\left(x-1\right))", "(2x-2)(x+1)"},
           {"Factorise $x^3-x$.", "x(x-1)(x+1)", "-x(1-x)(x+1)", "(x^2-x)(x+1)"},
           {"Write it in lowest terms.", R"(\frac34)", R"(\frac68 = \frac{3}{4})", R"(\frac68)"},
           {"Express 3/4 as a decimal.", "0.75", ".75", "3/4"},
           {"Rationalize the denominator.", R"(\frac{\sqrt2}{2})", R"(\sqrt{2}/2)", R"(\frac{1}{\sqrt2})"},
           {"Give the share in lowest terms.", R"(\frac{3}{4})", "3/4", R"(\dfrac{6}{8})"},
           {R"(Simplify $\sqrt{8}$.)", R"(2\sqrt{2})", R"(2\sqrt2)", R"(\sqrt8)"},
           {"Compute 2^5 + 1.", "33", "33.0", "2^5+1"}}) {
    CAPTURE(problem);
    CHECK(score(reference, boxed(right), student, "math", {{"problem", problem}}) == 1);
    CHECK(score(reference, boxed(wrong), student, "math", {{"problem", problem}}) == 0);
    CHECK(score(reference, boxed(wrong), student, "math", {{"problem", "What is it?"}}) == 1);
  }
  for (const auto& [problem, reference, reply] : std::vector<std::array<std::string, 3>>{
           {"A gas is allowed to expand. Find its volume in terms of x.", "2x+2", "2(x+1)"},
           {"By what factor does the area grow?", "(x+1)^2", "x^2+2x+1"},
           {"Expand $(x+1)^2$.", "x^2+2x+1", "So $(x+1)^2 = x^2+2x+1$."},
           {"Calculate $2^3-8$.", "0", "So $2^3-8 = 0$."}}) {
    CAPTURE(problem);
    CHECK(score(reference, reply, student, "math", {{"problem", problem}}) == 1);
  }
}
