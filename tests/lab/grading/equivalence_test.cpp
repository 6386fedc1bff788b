#include <random>

#include "grading/replies.hpp"

using namespace kvpress::test::replies;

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
             {"1\u00a0200", "1,200"},
             {"1200000", "1\u202f200\u202f000"},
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
