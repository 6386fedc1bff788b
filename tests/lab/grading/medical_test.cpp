#include "grading/replies.hpp"

using namespace kvpress::test::replies;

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
    for (const Meta& meta : {student, teacher}) CHECK(letters_accepted(reply, meta) == "C");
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
  for (const char* const reply : {"B", "(B) 2", "B. Paris"}) CHECK(letters_accepted(reply, {}) == "B");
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
