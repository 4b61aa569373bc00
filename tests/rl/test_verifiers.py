"""The built-in verifiers: `number`, `math` and `exact`."""

import random
from fractions import Fraction

import pytest

from instep.rl.rewards.final_answer import final_answer
from instep.rl.rewards.verifiers import final_number, same_math, same_number, same_text


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("9 * 2 = $<<9*2=18>>18 a day.\n#### 18", 18),
        ("#### 18 eggs\nQuestion 2 is next.", 18),
        ("#### The answer is 18, in 3 days", 18),
        ("#### 2. Add them\nThat is 14.", 14),
        ("#### 3 ways to do it\nThat is 14.", 14),
        ("#### Answer\n**14**", 14),
        ("<answer>2 + 3 = 5 in 4 days</answer> 6", 5),
        ("First 3, so \\boxed{1{,}200} in 5 days.", 1200),
        ("Put it in \\boxed{}. It is 4!", 4),
        ("It costs $1,234.50.", 1234.5),
        ("He owes -$5", -5),
        ("- first 3\n- 4 at last", 4),
        ("so (about .5)", 0.5),
        ("a 5-day week", 5),
        ("$18/day", 18),
        ("so 100/5 = 20 = A", 20),
        ("1, 2, 3", 3),
        ("答案是18。", 18),
        ("\\boxed{-\\dfrac34}", -0.75),
        ("\\boxed{x = \\$5 \\text{ per day}}", 5),
        ("\\boxed{12\\,\\text{cm}^2}", 12),
        ("\\(\\boxed{90^\\circ}\\)", 90),
        ("It is 2 1/2 cups", 2.5),
        ("2½", 2.5),
        ("1.5 million", 1_500_000),
        ("10 080 minutes", 10080),
        ("2e3", 2000),
        ("2 \\times 10^{-3}", Fraction(1, 500)),
        ("7 ####", 7),
        ("none", None),
        ("It is 3, so \\boxed{12", None),
    ],
)
def test_the_final_number(text, number):
    assert final_number(text) == number


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("\\boxed{3\\sqrt{2}}", "3\\sqrt{2}", 1),
        ("\\boxed{2}", "5\\sqrt{2}", 0),
        ("\\boxed{10080}", "10,\\!080", 1),
        ("\\boxed{2\\frac{1}{2}}", "2.5", 1),
        ("#### Step 2\nIt is 14.", "14", 1),
        ("1e100", "0", 0),
        ("1/0", "0", 0),
        ("1" * 3000 + "42", "42", 0),
        ("It is 51.", "51.0", 1),
        ("So it is $3 \\sqrt2$.", "3\\sqrt{2}", 1),
        ("", "51", 0),
        ("0/0", "0", 0),
        ("1e-999", "0", 0),
        ("1e-" + "9" * 5000, "0", 0),
        ("1e999", "2e999", 0),
        ("0." + "0" * 70 + "1", "0", 0),
        ("9007199254740993", "9007199254740992", 0),
        ("0.3333333333333333", "1/3", 0),
        ("0.25...", "0.25", 0),
        ("\\boxed{3 \\text{ or } 4}", "34", 0),
        ("\\boxed{25}", "x^2 + y^2 = 25", 0),
        ("4", "3, 4", 0),
        ("First 3, then \\boxed{\\pi}", "3", 0),
        ("\\boxed{5!}", "5", 0),
    ],
    ids=lambda value: str(value)[:30],
)
def test_number(reply, answer, reward):
    assert same_number(reply, answer) == reward


EXPRESSIONS = (
    *("{a}\\sqrt{{{b}}}", "{a}√{b}", "sqrt({a})", "{a}^{b}", "{a}^{{{b}}}", "{a}**{b}", "{a}²", "{a}\\pi", "{a} \\pi"),
    *("{a}x", "x^{a}", "{a} + {b}i", "{a} + {b}", "{a}-{b}", "{a} \\times {b}", "{a} x {b}", "{a}*{b}", "{a}:{b}"),
    *("({a}, {b})", "[{a}, {b})", "\\{{{a}, {b}\\}}", "\\frac{{{a}}}{{x}}", "\\frac{{\\pi}}{{{b}}}", "{a}/{b}/{a}"),
    *("{a}/0", "{a}.{b}.{a}", "x > {a}", "\\log_{a} {b}", "{a} \\pm {b}", "{a}.\\overline{{{b}}}", "{a},{b}"),
)
FRAMES = ("{}", "So it is {}.", "Step 1 gives $ {} $", "\\boxed{{{}}} in 1 step", "1\n#### {}", "<answer>{}</answer> 1")


def test_no_piece_of_an_expression_is_taken_for_the_whole():
    rng = random.Random(0)
    for _ in range(3000):
        a, b = rng.randrange(2, 100), rng.randrange(2, 100)
        expression = rng.choice(EXPRESSIONS).format(a=a, b=b)
        reply = rng.choice(FRAMES).format(expression)
        assert isinstance(final_answer(reply), str), reply
        assert same_number(reply, expression) == 1, reply
        assert same_number(f"\\boxed{{{rng.choice((a, b))}}}", expression) == 0, expression


def test_every_spelling_of_a_number_is_read_exactly():
    rng = random.Random(0)
    for _ in range(3000):
        n, below, power = rng.randrange(1, 10 ** rng.randrange(1, 90)), rng.randrange(2, 99), rng.randrange(-400, 400)
        spellings = {
            f"{n:,}".replace(",", rng.choice((",", "", "{,}", ",\\!", "\\,"))): Fraction(n),
            f"{n}.{below:02}": n + Fraction(below, 100),
            f"{n}/{below}": Fraction(n, below),
            f"\\frac{{{n}}}{{{below}}}": Fraction(n, below),
            f"{n}\\frac{{1}}{{{below}}}": n + Fraction(1, below),
            f"{n}e{power}": n * Fraction(10) ** power,
        }
        (spelling, value), sign = rng.choice(list(spellings.items())), rng.choice(("", "-"))
        reply = rng.choice(FRAMES).format(sign + spelling)
        assert final_number(reply) == (-value if sign else value), reply


def test_no_text_makes_number_raise():
    rng = random.Random(0)
    pieces = [
        *"0019.,-+/e{}()^$ \n&½٣²=",
        "\\boxed{",
        "\\frac{",
        "####",
        "<answer>",
        "</answer>",
        " million",
        "\\text{",
    ]
    for _ in range(5000):
        text = "".join(rng.choices(pieces, k=rng.randrange(12)))
        assert same_number(text, text) in (0, 1)
    for piece in pieces:
        assert same_number(piece * 5000, "42") == 0


@pytest.mark.parametrize(
    ("reply", "answer", "reward"),
    [
        ("So \\boxed{\\sqrt{18}}.", "3\\sqrt{2}", 1),
        ("\\boxed{3}", "3\\sqrt{2}", 0),
        ("\\boxed{2}", "5\\sqrt{2}", 0),
        ("<answer>3\\sqrt{2}</answer>", "It comes to $\\boxed{3\\sqrt{2}}$, in 2 steps.", 1),
        ("\\boxed{10080}", "10,\\!080", 1),
        ("The answer is $(x+1)^2$.", "x^2 + 2x + 1", 1),
        ("She makes 1200 dollars.", "600 * 2 = <<600*2=1200>>1200 in 3 days\n#### 1,200", 1),
        ("\\boxed{2\\frac{1}{2}}", "2.5", 1),
        ("\\boxed{\\sqrt{18}}", "about 3\\sqrt{2} meters", 1),
        ("The side is 3\\sqrt{2}.", "3", 0),
        ("\\boxed{0.002}", "2e-03", 1),
        ("#### Step 2\nIt is 14.", "14", 1),
        ("1e100", "0", 0),
        ("1/0", "0", 0),
        ("\\boxed{0.0000001}", "0", 0),
        ("It is 12, so \\boxed{12", "12", 0),
        ("", "0", 0),
        ("Paris", "Paris", None),
    ],
)
def test_math(reply, answer, reward):
    assert same_math(reply, answer) == reward


def test_exact():
    assert [same_text(reply, "café") for reply in (" cafe\u0301\n", "Café", "café.")] == [1, 0, 0]
