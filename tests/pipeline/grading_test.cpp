#include <fmt/format.h>

#include <catch2/catch_test_macros.hpp>
#include <chrono>
#include <kvpress/pipeline/teacher_student.hpp>
#include <nlohmann/json.hpp>
#include <random>

using nlohmann::json;

namespace {

using Pairs = std::initializer_list<std::pair<const char*, const char*>>;

constexpr const char* student = R"({"role": "student", "finish_reason": "stop"})";
constexpr const char* cut_student = R"({"role": "student", "finish_reason": "length"})";
constexpr const char* teacher = R"({"role": "teacher", "finish_reason": "stop", "truncated": false})";
constexpr const char* cut_teacher = R"({"role": "teacher", "finish_reason": "length", "truncated": true})";

/// -1 if the row is not graded.
double score(const json& reference, std::string_view reply, const char* meta = "{}", const char* mode = "math",
             const json& input = json::object()) {
  return kvpress::grade({.mode = mode, .answer = reference.dump(), .input = input.dump(), .meta = meta}, reply)
      .value_or(-1);
}

std::string boxed(const std::string& answer) { return "So it is $\\boxed{" + answer + "}$."; }

/// All the letters for which the reply would be marked right.
std::string letters_accepted(std::string_view reply, const char* meta) {
  std::string accepted;
  for (const char letter : std::string_view("ABCDEFGHIJ")) {
    if (score(std::string(1, letter), reply, meta, "medxpertqa") == 1) accepted += letter;
  }
  return accepted;
}

}  // namespace

TEST_CASE("grading: one answer has many spellings") {
  for (const auto& [reference, answer] :
       Pairs{{R"(\text{(B)})", "B"},
             {"B", R"(\textbf{(B)}\ 12)"},
             {"4,-7", "-7, 4"},
             {"4,-7", R"(x = -7 \text{ or } x = 4)"},
             {R"(\{1,2,3\})", "3, 2, 1"},
             {"1, 2, 3", R"(3, 1, \text{ and } 2)"},
             {"110,130", "130, 110"},
             {"31_6", "31"},
             {"31_6", "31_{6}"},
             {R"(2\frac{1}{4})", R"(\frac{9}{4})"},
             {"-2.25", "-2 1/4"},
             {R"(137 \frac{1}{2})", "137.5"},
             {R"(x \in [0,3])", "[0,3]"},
             {"(0,3]", R"(0 < x \le 3)"},
             {R"((3,\infty))", "x > 3"},
             {R"([-\infty,2])", R"([-\infty, 4/2])"},
             {R"((-\infty,1)\cup(2,\infty))", R"((2,+\infty) \cup (-\infty,1))"},
             {R"((-\infty,1)\cup(2,\infty))", R"(x<1 \text{ or } x>2)"},
             {R"(\frac{\pi}{3})", R"(\pi/3)"},
             {R"(\frac{\pi}{3})", "π/3"},
             {R"(\frac\pi3)", "pi / 3"},
             {"18", "18 dollars"},
             {"18", R"(\$18.00)"},
             {R"(5\text{ cm})", "5 centimeters"},
             {"5", "5cm"},
             {"5", "5 m"},
             {R"(864 \mbox{ inches}^2)", "864"},
             {"12", R"(12\,\mathrm{m/s^2})"},
             {"12", R"(12 \text{ square units})"},
             {"3, 4", "4 cm, 3 cm"},
             {R"(90^\circ)", "90"},
             {"90", "90 degrees"},
             {R"(25^{\circ}\mathrm{C})", "25°"},
             {R"(50\%)", "50"},
             {R"(50\%)", "0.5"},
             {"0.5", "50 percent"},
             {"1500000", "1.5 million"},
             {R"(10,\!080)", "10080"},
             {"1000000", R"(1\,000\,000)"},
             {"1000", "1 000"},
             {"41.0", "41"},
             {"41", "41.00000000000001"},
             {"1e-05", "0.00001"},
             {"4.5e33", R"(4.5 \times 10^{33})"},
             {"0.3333333333333333", R"(\frac13)"},
             {R"(\frac13)", R"(0.\overline{3})"},
             {R"(\frac16)", R"(0.1\overline6)"},
             {R"(2\sqrt{2})", R"(\sqrt8)"},
             {R"(\frac{\sqrt3}{3})", R"(\frac{1}{\sqrt{3}})"},
             {"-2", R"(\sqrt[3]{-8})"},
             {R"(3\sqrt2)", "3*sqrt(2)"},
             {"2^{64}", "18446744073709551616"},
             {"120", "5!"},
             {"10", R"(\binom52)"},
             {"3", R"(\log_2 8)"},
             {R"(\frac12)", R"(\sin 30^\circ)"},
             {"0", R"(\sin\pi)"},
             {"6-5i", "-5i+6"},
             {"2i", "(1+i)^2"},
             {"x^2+2x+1", "(x+1)^2"},
             {R"(\cot x)", R"(\frac{\cos x}{\sin x})"},
             {R"(2\ln x)", R"(\ln(x^2))"},
             {"4abc", "4cba"},
             {"2m+3", "3 + 2 m"},
             {"a_1+a_2", "a_{2}+a_{1}"},
             {"y = 2x+3", "2x+3"},
             {"y = 2x+3", "2x - y + 3 = 0"},
             {"f(x)=2x", "2x"},
             {"5", "x = 2+3 = 5"},
             {R"(\sqrt2)", R"(\sqrt2 \approx 1.41)"},
             {"x+y>1", "2 < 2x+2y"},
             {R"(1 \pm \sqrt{19})", R"(1-\sqrt{19}, 1+\sqrt{19})"},
             {R"(\{1\pm\sqrt5,-2\})", R"(-2, 1+\sqrt5, 1-\sqrt5)"},
             {"(1,2)", "x=1, y=2"},
             {"(1,2)", "(x,y)=(1,2)"},
             {"(2,100)", "(2, 100)"},
             {"(1,2),(3,4)", "(3,4),(1,2)"},
             {"3:4", R"(\frac34)"},
             {R"(\begin{pmatrix} 1/2 & 0 \\ 0 & 1 \end{pmatrix})", R"(\begin{bmatrix}0.5&0\\0&1\end{bmatrix})"},
             {R"(\begin{pmatrix} 1 \\ 2 \end{pmatrix})", "(1, 2)"},
             {R"(\begin{pmatrix} 1 \\ 2 \end{pmatrix})", R"(\frac12\begin{pmatrix}2\\4\end{pmatrix})"},
             {R"(\text{Evelyn})", "evelyn"},
             {R"(\text{4:30 p.m.})", R"(4:30 \text{ PM})"},
             {R"(\emptyset)", R"(\{\})"},
             {R"(\int_0^1 f)", R"(\int_{0}^{1}f)"}}) {
    CAPTURE(reference, answer);
    CHECK(score(reference, boxed(answer)) == 1);
  }
}

TEST_CASE("grading: answers that look alike are told apart") {
  for (const auto& [reference, answer] :
       Pairs{{"18", "180"},
             {"18", "-18"},
             {"18", "18x"},
             {"18", "18 million"},
             {"18", "18 or 19"},
             {"18", "18 or more"},
             {"3", "3 squared"},
             {"3", R"(3\pi)"},
             {"3", R"(3\text{i})"},
             {R"(5\text{ cm})", "5 meters"},
             {R"(0.5\%)", R"(50\%)"},
             {"31_6", "31_7"},
             {"(1,2)", "(2,1)"},
             {"(1,2)", "[1,2]"},
             {"(1,2]", "[1,2)"},
             {"(1,2)", R"(\{1,2\})"},
             {"1,2", "1,2,3"},
             {"1,1,2", "1,2,2"},
             {"1,2", "12"},
             {"(2,100)", "2100"},
             {"120,450", "450,120"},
             {"x=1, y=2", "x=2, y=1"},
             {"x=5", "y=5"},
             {R"(2\frac14)", R"(\frac12)"},
             {"11/2", "1 1/2"},
             {R"(\frac{1}{23})", R"(\frac{12}{3})"},
             {R"(\frac13)", "0.33"},
             {R"(\pi)", "3.14159"},
             {"1e-20", "2e-20"},
             {"0", "1e-20"},
             {"2^{100}", "2^{100}-1"},
             {"1000000000001", "1000000000002"},
             {"2004!", "2005!"},
             {R"(\frac10)", R"(\frac20)"},
             {"x", "|x|"},
             {"x+y", "2x"},
             {"R+1", "r+1"},
             {"x^2-1", "(x-1)^2"},
             {"5x-7y+4=0", "0"},
             {"y=2x+3", "y=2x-3"},
             {"x+y>1", "x+y<1"},
             {"x>3", R"(x\ge3)"},
             {R"(\infty)", R"(-\infty)"},
             {R"(1\pm\sqrt2)", R"(1+\sqrt2)"},
             {"4:30", "2:15"},
             {"4:30 a.m.", "4:30 p.m."},
             {R"(\text{listen})", "silent"},
             {R"(\text{(B)})", "C"},
             {R"(\text{(B)})", "A or B"},
             {R"(\begin{pmatrix}1&2\\3&4\end{pmatrix})", R"(\begin{pmatrix}1&3\\2&4\end{pmatrix})"},
             {R"(\text{})", R"(\text{})"}}) {
    CAPTURE(reference, answer);
    CHECK(score(reference, boxed(answer)) == 0);
  }
}

TEST_CASE("grading: fractions and polynomials are equal when integer arithmetic says so") {
  std::mt19937 random(1);
  const auto pick = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  for (int round = 0; round < 300; ++round) {
    const int a = pick(1, 6), b = pick(1, 6), c = pick(1, 6), d = pick(1, 6), sum = a + b + pick(0, 1);
    CAPTURE(a, b, c, d, sum);
    CHECK(score(fmt::format("\\frac{{{}}}{{{}}}", a, b), boxed(fmt::format("{}/{}", c, d))) == (a * d == b * c));
    CHECK(score(fmt::format("{}\\sqrt{}", a, b), boxed(fmt::format("\\sqrt{{{}}}", c * d))) == (a * a * b == c * d));
    CHECK(score(fmt::format("(x+{})(x+{})", a, b), boxed(fmt::format("x^2+{}x+{}", sum, a * b))) == (sum == a + b));
  }
}

TEST_CASE("grading: what a student adds after its answer changes nothing") {
  for (const std::string answer : {"45",
                                   "45.",
                                   "**45**",
                                   "$45$",
                                   R"(\(45\))",
                                   "\\[\n45\n\\]",
                                   "`45`",
                                   "# 45",
                                   "$45",
                                   "45 dollars",
                                   "**45 dollars**",
                                   "45 cups of feed",
                                   "About 45 dollars",
                                   "45!",
                                   "45, Janet has 3 ducks",
                                   "45 eggs in total. She has 3 ducks.",
                                   "Answer: 9 ducks times 5 eggs is 45",
                                   "45%",
                                   "45, because 9 * 5 is that",
                                   "45 (9 times 5)",
                                   "x = 45",
                                   "The answer is 45.",
                                   "**Answer:** 45",
                                   "**Final Answer**\n\n45",
                                   "Answer: **45** in 2 days",
                                   "The answer is:\n\\[\n45\n\\]",
                                   "9 * 5 = 45",
                                   "Jill earns $45 per year.",
                                   "Final answer: 3 dozen * $15 per dozen = $45",
                                   "She has 9 * 5.\n#### 45",
                                   "<answer>45</answer>",
                                   R"(\boxed{45})"}) {
    CAPTURE(answer);
    CHECK(score(45, answer, student) == 1);
    for (const char* const ramble :
         {"\n\nStep 1: Find the number of ducks that", "\nStep 1: Add 3 + 4 = 7\nStep 2",
          "\r\n\r\n### Step 1\r\n\r\nThere are 7", "\n\nExplanation:\n1. She has 7 ducks.\n2.",
          "\n\n1. She has 7 ducks.\n2. She", "\n\nQuestion 2: What is 3 + 4?\nIt is 7."}) {
      CAPTURE(ramble);
      for (const char* const meta : {student, cut_student}) {
        CHECK(score(45, answer + ramble, meta) == 1);
        for (const int other : {1, 2, 7}) CHECK(score(other, answer + ramble, meta) == 0);
      }
    }
  }
  CHECK(score(45, "45 dollars\n\nStep 1: Find the number of ducks that") == 1);
}

TEST_CASE("grading: a problem's heading ends the reply only after a marked answer") {
  for (const std::string heading :
       {"\n\nQuestion: ", "\n\n**Question:** ", "\n\n### Problem\n", "\nQuestion 2: ", "\nQ: "}) {
    for (const char* const ending : {"How much?\n9*2=18. So \\boxed{18}.", "How much?\nThe answer is 18."}) {
      const std::string problem = heading + ending;
      CAPTURE(problem);
      for (const char* const given : {"Janet has 16 eggs.", "She has 16 eggs. So 9 are left.", "16 eggs per day.",
                                      "Patient is 65 years old.", "16 - 7 = 9"}) {
        CAPTURE(given);
        for (const char* const meta : {student, teacher}) {
          for (const char* const mode : {"math", "medcalc"}) CHECK(score(18, given + problem, meta, mode) == 1);
        }
      }
      for (const char* const marked : {"45", "**45** dollars.", "45, because 9 * 5 is that", "So it is \\boxed{45}.",
                                       "She has 9.\nThe answer is 45.", "She has 9 * 5.\n#### 45"}) {
        CAPTURE(marked);
        for (const char* const meta : {student, cut_student}) CHECK(score(45, marked + problem, meta) == 1);
      }
    }
    CHECK(letters_accepted("(A) Lupus is tempting." + heading + "Which?\n\\boxed{C}", student) == "C");
    CHECK(letters_accepted("C" + heading + "Which?\n\\boxed{B}", student) == "C");
  }
}

TEST_CASE("grading: only a bare opening goes before a finished student's last statement") {
  for (const std::string opening : {"16 eggs per day.", "16 eggs in total", "16 eggs, which she sells.",
                                    "16 (eggs laid) less 3 is 13.", "Answer: Janet has 16 eggs."}) {
    CAPTURE(opening);
    const std::string reply = opening + "\nShe eats 3...\nFinal answer: 18\nTo check";
    CHECK(score(18, reply, student) == 1);
    CHECK(score(16, reply, cut_student) == 1);
  }
  for (const std::string opening : {"45", "45 dollars", "**$45**.", "The answer is 45."}) {
    CAPTURE(opening);
    for (const char* const step : {"They wait 10 minutes.", "She actually pays 10.", "Wait time is 10."})
      CHECK(score(45, opening + "\n\nStep 1: " + step + " The answer is 10 for part one", student) == 1);
    for (const char* const retraction :
         {"\nWait, no.", "\nShe has 9. But wait!", "\n**Actually**, no.", "\nI made a mistake."})
      CHECK(score(10, opening + retraction + " The answer is 10.", student) == 1);
  }
  for (const char* const reply :
       {"(A) Lupus is tempting, but does not fit.\nThe answer is (C).",
        "A. Lupus: unlikely\nC. Gout: fits\n\nThe answer is C.", "Option A: no.\nThe answer is C",
        "(C)\n\nWith a rash, the answer would be A.", "The answer is C. With a rash, the answer would be A."}) {
    CAPTURE(reply);
    CHECK(letters_accepted(reply, student) == "C");
  }
  CHECK(score("Evelyn", "First, compare them.\nThe answer is Evelyn.", student) == 1);
  CHECK(score("Evelyn", "## Solution\nThe answer is Evelyn.", student) == 1);
  CHECK(score("03/07/2021", "06/01/2020: her last period.\nThe answer is 03/07/2021.", student, "medcalc") == 1);
}

TEST_CASE("grading: a statement's value is told from the numbers around it") {
  for (const char* const reply :
       {"**Final Answer:** After 3 weeks, she has 18 apples.", "Answer: In 3 days Janet earns $18.",
        "Answer: After week 3, she has 18.", "Answer: If she works 3 days, she earns $18 in 3 parts.",
        "Answer: The 3 friends pay $18.", "Answer: After 18 days, she is done.",
        "Answer: After 18 days, when she has 3.", "Answer: In total 18 apples, from 3 trees.",
        "Answer: At 18 mph for 3 hours.", "The answer is 18 dollars for 3 eggs.", R"({"answer": 18, "steps": 3})",
        R"({"steps": 3, "final_answer": "18", "note": "x = 3"})",
        "```json\n{\n  \"answer\": 18,\n  \"steps\": 3\n}\n```", "{'answer': '18', 'steps': 3}",
        R"({"answer": "\\frac{36}{2}", "steps": 3})", R"(\boxed{\textbf{(C) }18})", R"(\boxed{\text{(C)}\ 18})",
        R"(\boxed{\text{(C) 18}})", "The answer is (C) 18."}) {
    CAPTURE(reply);
    for (const char* const meta : {student, teacher}) {
      CHECK(score(18, reply, meta) == 1);
      CHECK(score(3, reply, meta) == 0);
    }
  }
  CHECK(score("C", R"(\boxed{\textbf{(C) }5})") == 1);
  CHECK(score(R"(\textbf{(C) }5)", R"(\boxed{\textbf{(C)}\ 5})") == 1);
}

TEST_CASE("grading: a minus sign may be a dash or a word") {
  for (const char* const reply :
       {"The answer is –5.", "The answer is negative 5.", "The answer is minus 5.", "–5", "Negative 5",
        "So it is **–5**.", "It is negative **5**.", R"(\boxed{\text{negative } 5})"}) {
    CAPTURE(reply);
    CHECK(score(-5, reply, student) == 1);
    CHECK(score(5, reply, student) == 0);
  }
  for (const char* const reply : {"The total – 5 eggs.", "The answer is 8 minus 3 = 5.", "She has 8–3 = 5."}) {
    CAPTURE(reply);
    CHECK(score(5, reply, student) == 1);
  }
}

TEST_CASE("grading: boxes side by side are one list") {
  for (const std::string between :
       {" and ", " or ", ", ", ", and ", "$ and $", R"(\) or \()", R"( \quad\text{and}\quad )"}) {
    const std::string reply = "Not \\boxed{1}. It is $\\boxed{3}" + between + "\\boxed{5}$.";
    CAPTURE(reply);
    CHECK(score("5, 3", reply) == 1);
    CHECK(score(reply, "\\boxed{3, 5}") == 1);
    for (const int alone : {3, 5}) CHECK(score(alone, reply) == 0);
    CHECK(letters_accepted("\\boxed{(A) 3}" + between + "\\boxed{(C) 5}", student).empty());
  }
  for (const std::string between : {"\n\n", " or rather ", ", and so ", ". "})
    CHECK(score(5, "\\boxed{3}" + between + "\\boxed{5}") == 1);
  CHECK(score(5, R"(\boxed{\boxed{5}})") == 1);
}

TEST_CASE("grading: the answer is found among working, lists and corrections") {
  for (const auto& [reference, reply] :
       Pairs{{"45", "45. Step 1: Count 7"},
             {"45", "The answer is 45. Question 2: What is 3 + 4? The answer is 7."},
             {"45", "So she has 45.\nShe is 3.\nThus 45 remain.\n\nQ: What is 3 + 4?\nIt is 7"},
             {"1", "1\n\nStep 2: Count 7"},
             {"1", "The answer is 1. We saw 7 of them."},
             {"45", "1. She has 9 ducks.\n2. She gets 45 eggs.\n3. Done."},
             {"45", "5. She has 9 ducks.\n6. She gets 45 eggs."},
             {"45", "16 - 7 = 9\n\n9 * 5 = 45"},
             {"45", "9 ducks lay 5 eggs each, which makes 45."},
             {"45", "x = 9\ny = 5x = 45"},
             {"45", "She gets 45 eggs, as in step 2."},
             {"45", "She makes **$45** in 2 days."},
             {"45", "44\n\nWait, that is wrong. The answer is 45."},
             {"45", "44\n\nLet me check: \\boxed{45}"},
             {"45", "The answer is 45. I hope this answer is useful to 2 readers."},
             {"45", "If the answer is 7, it fails. So she has 45."},
             {"45", "Step 3: Find the final answer:\n9 ducks lay eggs.\nShe has 45."},
             {"45", "#### 1. Count\nShe has 45."},
             {"45", "**Problem:** What is 9 * 5?\n\n\\boxed{45}"},
             {"45", "We have 9 ducks.\n\n**Question:** How many eggs?\n\n\\boxed{45}"},
             {"45", "<think>The answer is 7.</think>She has 45."},
             {"45", "For $x = 9$ we get\n\\[\ny = 5x = 45.\n\\]"},
             {"45", "She has 45.\nThe final answer is within \\boxed{}."},
             {"-45", "-45\n\nStep 1"},
             {"45", "- She has 9 ducks.\n- So she has 45."},
             {R"(\frac{\pi}{3})", R"(The answer is $\frac{\pi}{3}$, or 60 degrees.)"},
             {R"(2\sqrt3)", R"(So the side is $x = 2\sqrt{3}$.)"},
             {"(1,2)", "(1, 2)\n\nStep 1: Add 3"},
             {"3,4", "The answer is $4$ and $3$."},
             {R"((0,9) \cup (9,36))", R"(The answer is $(0,9) \cup (9,36)$.)"},
             {R"(\text{Evelyn})", "The answer is Evelyn."},
             {R"(\text{even})", "Even.\n\nStep 1: Put in -x"}}) {
    CAPTURE(reply);
    for (const char* const meta : {student, teacher}) CHECK(score(reference, reply, meta) == 1);
  }
}

TEST_CASE("grading: a reply that is cut off before its answer has none") {
  for (const char* const reply :
       {"1. She has 9 ducks.\n2. She gets 45 eggs.\n3.",
        "Step 1: She has 9 ducks.\nStep 2: She gets 45 eggs, and\nStep 3", "9 * 5 = 45, and then 1 + 2 + 3",
        "To find the answer, take 45.\n\nStep 1: Add 2 and 3", "45 + 3 + 2 +",
        "\\boxed{}\n\nStep 1: Add 45 and \\boxed{3"}) {
    for (const char* const meta : {cut_student, cut_teacher, R"({"truncated": true})"}) {
      CAPTURE(reply, meta);
      for (const int number : {1, 2, 3, 45}) CHECK(score(number, reply, meta) == 0);
    }
  }
  CHECK(score(45, "She has 9 * 5.\nThe answer is 45.\n\nTo check it, take 3", cut_teacher) == 1);
  CHECK(score(45, "So the answer is 45.\n\nThe answer is 45.\n\nThe answer is 4", cut_teacher) == 1);
  CHECK(score(45, "The answer is 45.\n\nStep 1: Add 3 and 4.\nThe answer is 7.", student) == 1);
  CHECK(score(45, "She has 45.", R"({"role": "student", "truncated": true})") == 1);
}

TEST_CASE("grading: a blank reference is not graded, and is no alternative") {
  for (const char* const mode : {"math", "medcalc", "medxpertqa", "ruler"}) {
    CAPTURE(mode);
    for (const json& blank : {json(""), json(" \n"), json::array(), json::array({"", " "})})
      CHECK(score(blank, "", "{}", mode) == -1);
    CHECK(score(json::array({"", "7"}), "", "{}", mode) == 0);
    CHECK(score(json::array({"", "7"}), "7", "{}", mode) == 1);
  }
  CHECK(score("#### ", "") == 0);
}

TEST_CASE("grading: multiple choice") {
  for (const char* const reply : {"C",
                                  "c",
                                  "C.",
                                  "C. Sam",
                                  "C.Sam",
                                  "(C) 2",
                                  R"({"answer": "C", "other": "A"})",
                                  "(C)",
                                  "**C**",
                                  "C) Gout",
                                  "[C]",
                                  "C: Gout",
                                  "Option C",
                                  "The answer is C",
                                  "The answer is (C).",
                                  "Answer: **C**",
                                  "The correct option is C because A is rare.",
                                  "The answer is Gout (C).",
                                  R"(\boxed{C})",
                                  R"(\boxed{\text{(C) Gout}})",
                                  R"($\boxed{\textbf{C}}$)",
                                  "C\n\nOption A is wrong, and so is (B).",
                                  "C. Gout\n\nA. is too rare.\nB. is too.",
                                  "The answer is C.\n\nQuestion: Which?\nThe answer is (B).",
                                  "Option A is wrong. Option C is correct. Option D is rare.",
                                  "A patient like this has gout (C).",
                                  "E. coli is rare, so I choose (C).",
                                  "The answer is B. Wait, no: the answer is C.",
                                  "A. Sam: no\nB. Ann: no\n\nAnswer: C"}) {
    CAPTURE(reply);
    for (const char* const meta : {student, teacher}) CHECK(letters_accepted(reply, meta) == "C");
  }
  for (const char* const reply :
       {"", "A patient came in.", "I think so.", "E. coli is rare.", "U.S. data are few.", "B cells make it.",
        R"(\boxed{\text{Vitamin D}})", "The answer is A or B.", R"(\boxed{A, C})", "The answer is not (A).",
        "Answer: A fever of unknown origin", "A. Sam is too old.\nB. Ann is too young.", "(A) is wrong.",
        "Answer: A CT scan", "Answer: A Gram-negative rod"}) {
    CAPTURE(reply);
    CHECK(letters_accepted(reply, student).empty());
  }
  CHECK(letters_accepted("C\n\nLet us see. Is it (A)? Or else (B)", cut_student) == "C");
  CHECK(letters_accepted("Let us see. It may be (A). Or else (B)", cut_student).empty());
  CHECK(letters_accepted("Answer: A Gout", student) == "A");
  CHECK(letters_accepted("Answer: A Pap smear (C)", student) == "C");
  for (const char* const reply : {"B", "(B) 2", "B. Paris"}) CHECK(letters_accepted(reply, "{}") == "B");
  CHECK(score(" (c) ", "C", student, "medxpertqa") == 1);
}

TEST_CASE("grading: MedCalc") {
  const auto right = [](const char* type, const json& truth, const json& low, const json& high, const char* reply) {
    return score(truth, reply, student, "medcalc",
                 {{"Output Type", type}, {"Lower Limit", low}, {"Upper Limit", high}}) == 1;
  };
  for (const char* const reply :
       {"2.5", "2.4 mg", "Her GFR is 2.5 mL/min/1.73 m^2.", "So it is 2.5 kg/m².", "The answer is 2.5 for her HbA1c.",
        R"(\boxed{\frac52})", R"(\boxed{2.6 \text{ mL/min/1.73 m}^2})", "2.5 mL/min/1.73 m²\n\nStep 1: Weigh",
        R"(\boxed{\text{FEV}_1 \approx 2.5\%})"}) {
    CAPTURE(reply);
    CHECK(right("integer", "2.5", "2.375", "2.625", reply));
  }
  for (const char* const reply : {"2", "3", "25", "-2.5", R"(\boxed{2.5 \text{ or } 4})", R"(\boxed{5-2.5})", ""}) {
    CAPTURE(reply);
    CHECK_FALSE(right("integer", "2.5", "2.375", "2.625", reply));
  }
  CHECK(right("integer", 2.5, "", "", "2.5"));
  CHECK(right("integer", 40, 38, 42, "41"));
  CHECK(right("Integer", "3.0", 3, 3, "3.2"));
  CHECK_FALSE(right("integer", 3, 3, 3, "4"));
  CHECK(right("decimal", -10, -9.5, -10.5, "−10.2"));

  for (const char* const reply : {"3/7/2021", "2021-03-07", R"(\boxed{\text{March 7, 2021}})", "7 March 2021",
                                  "**03/07/2021**\n\nStep 1: It began on 06/01/2020"}) {
    CAPTURE(reply);
    CHECK(right("date", "03/07/2021", "", "", reply));
    CHECK_FALSE(right("date", "07/03/2021", "", "", reply));
  }
  for (const char* const reply : {"(4, 3)", R"(\boxed{4 \text{ weeks and } 3 \text{ days}})", R"(\boxed{4, 3})", "4w3d",
                                  "4 weeks, 3 days\n\nStep 1: A term has 40 weeks"}) {
    CAPTURE(reply);
    CHECK(right("integer", "('4 weeks', '3 days')", "", "", reply));
    CHECK(right("integer", json::array({"4 weeks", "3 days"}), "", "", reply));
    CHECK_FALSE(right("integer", "('3 weeks', '4 days')", "", "", reply));
  }
  CHECK(right("integer", "('4 weeks', '0 days')", "", "", "4 weeks"));
}

TEST_CASE("grading: endless and broken replies are wrong, and soon") {
  const auto start = std::chrono::steady_clock::now();
  for (const char* const piece : {"(", "{", "\\boxed{", "\\sqrt", "9", "9,", "9^", "-", " ", "\n", "*", "\\[", "\xFF",
                                  "é", "The answer is ", "Question: 9\n", "9!", "\\boxed{9}, ", "\"answer\": \""}) {
    for (const size_t size : {1500, 200'000}) {
      std::string text;
      while (text.size() < size) text += piece;
      CAPTURE(piece, size);
      for (const std::string& reply : {text, boxed(text + "x")}) {
        CHECK(score(45, reply, student) == 0);
        CHECK(score("C", reply, student, "medxpertqa") == 0);
        CHECK(score("03/07/2021", reply, student, "medcalc") == 0);
      }
    }
  }
  CHECK(std::chrono::steady_clock::now() - start < std::chrono::seconds(60));
}
