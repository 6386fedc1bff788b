#include <chrono>

#include "grading/replies.hpp"

using namespace kvpress::test::replies;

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
      for (const Meta& meta : {student, cut_student}) {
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
        for (const Meta& meta : {student, teacher}) {
          for (const char* const mode : {"math", "medcalc"}) CHECK(score(18, given + problem, meta, mode) == 1);
        }
      }
      for (const char* const marked : {"45", "**45** dollars.", "45, because 9 * 5 is that", "So it is \\boxed{45}.",
                                       "She has 9.\nThe answer is 45.", "She has 9 * 5.\n#### 45"}) {
        CAPTURE(marked);
        for (const Meta& meta : {student, cut_student}) CHECK(score(45, marked + problem, meta) == 1);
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
    for (const Meta& meta : {student, teacher}) {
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
    for (const Meta& meta : {student, teacher}) CHECK(score(reference, reply, meta) == 1);
  }
}

TEST_CASE("grading: a reply that is cut off before its answer has none") {
  for (const char* const reply :
       {"1. She has 9 ducks.\n2. She gets 45 eggs.\n3.",
        "Step 1: She has 9 ducks.\nStep 2: She gets 45 eggs, and\nStep 3", "9 * 5 = 45, and then 1 + 2 + 3",
        "To find the answer, take 45.\n\nStep 1: Add 2 and 3", "45 + 3 + 2 +",
        "\\boxed{}\n\nStep 1: Add 45 and \\boxed{3"}) {
    for (const Meta& meta : {cut_student, cut_teacher, Meta{.truncated = true}}) {
      CAPTURE(reply, meta.role);
      for (const int number : {1, 2, 3, 45}) CHECK(score(number, reply, meta) == 0);
    }
  }
  CHECK(score(45, "She has 9 * 5.\nThe answer is 45.\n\nTo check it, take 3", cut_teacher) == 1);
  CHECK(score(45, "So the answer is 45.\n\nThe answer is 45.\n\nThe answer is 4", cut_teacher) == 1);
  CHECK(score(45, "The answer is 45.\n\nStep 1: Add 3 and 4.\nThe answer is 7.", student) == 1);
  CHECK(score(45, "She has 45.", {.role = Meta::Role::student, .truncated = true}) == 1);
}

TEST_CASE("grading: a blank reference is not graded, and is no alternative") {
  for (const char* const mode : {"math", "medcalc", "medxpertqa", "ruler"}) {
    CAPTURE(mode);
    for (const json& blank : {json(""), json(" \n"), json::array(), json::array({"", " "})})
      CHECK(score(blank, "", {}, mode) == -1);
    CHECK(score(json::array({"", "7"}), "", {}, mode) == 0);
    CHECK(score(json::array({"", "7"}), "7", {}, mode) == 1);
  }
  CHECK(score("#### ", "") == 0);
}

TEST_CASE("grading: endless and broken replies are wrong, and soon") {
  const auto start = std::chrono::steady_clock::now();
  for (const char* const piece : {"(",
                                  "{",
                                  "\\boxed{",
                                  "\\sqrt",
                                  "9",
                                  "9,",
                                  "9^",
                                  "-",
                                  " ",
                                  "\n",
                                  "*",
                                  "\\[",
                                  "\xFF",
                                  "é",
                                  "The answer is ",
                                  "Question: 9\n",
                                  "9!",
                                  "\\boxed{9}, ",
                                  "\"answer\": \"",
                                  "two ",
                                  "It is 9. Two ways. "}) {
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
