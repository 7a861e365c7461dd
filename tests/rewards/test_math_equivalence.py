"""Which mathematical answers are equal, rule by rule."""

# ruff: noqa: RUF001

import pytest

from megarl.rewards.math_answers import grade


def pairs(table):
    """Each line of a table is a gold answer and then answers to it, with ¦ between them."""
    rows = [[cell.strip() for cell in line.split("¦")] for line in table.strip().splitlines()]
    return [(gold, answer) for gold, *answers in rows for answer in answers]


RIGHT = r"""
1e-05 ¦ 0.00001 ¦ 10^{-5} ¦ 10^-5 ¦ \frac{1}{100000} ¦ 1E-5 ¦ 1 \times 10^{-5} ¦ 1\mathrm{e}-5
4.5e33 ¦ 4.5 \times 10^{33} ¦ 45\cdot10^{32} ¦ 4.5 x 10^33 ¦ 4.5*10**33 ¦ 4.5×10³³ ¦ 4.5e+33 \text{ erg/s}
1 234 ¦ 1234 ¦ 1,234 ¦ 1{,}234 ¦ 1\,234 ¦ 1,\!234 ¦ 1234.00 ¦ \mathbf{1234} ¦ \text{1234} ¦ $1234$. ¦ **1234**
２２ ¦ 22 ¦ 022 ¦ +22 ¦ 22^{\text{nd}} ¦ 22nd ¦ x = 22 ¦ 20+2=22 ¦ \approx 22 ¦ \{22\} ¦ (22) ¦ \textbf{(B) } 22
4{,}5 ¦ 4.5 ¦ 4\frac12 ¦ 4 1/2 ¦ 4½ ¦ 9/2 ¦ \frac92 \text{ or } 4.5
\frac13 ¦ 0.333333 ¦ 0.\overline{3} ¦ 33\frac13\% ¦ 33.3333\% ¦ \frac13 \approx 0.33 ¦ 1:3 ¦ 0.3333333333333333
\frac23 ¦ 0.666667 ¦ 0.6666666 ¦ {2 \over 3}
0.30000000000000004 ¦ 0.3 ¦ .3
0.10000000149011612 ¦ 0.1
\sqrt2 ¦ 1.414214 ¦ sqrt(2) ¦ √2 ¦ 2^{0.5} ¦ \frac2{\sqrt2} ¦ \frac{2}\sqrt2 ¦ 2\sin 45^\circ ¦ \sqrt{3+2\sqrt2}-1
6 ¦ 2(3) ¦ (2)(3) ¦ 3! ¦ 2\binom32 ¦ 3\sqrt{4} ¦ \log_2 64 ¦ \sum_{i=1}^{3} i ¦ \int_0^2 3x \, dx ¦ |-6|
2^{1009} ¦ 2\cdot 4^{504}
25\% ¦ 25 ¦ 0.25 ¦ \frac14 ¦ 25% ¦ 25 \text{ percent} ¦ 25 per cent ¦ 25\text{\%}
(10\%, 20\%) ¦ (0.1, 0.2) ¦ (10, 20)
5 ¦ 5 cm ¦ 5 apples ¦ 5\text{ m} ¦ 5\,\mathrm{m/s^2} ¦ 5 m/s ¦ \$5 ¦ \$5.00 \text{ per hour} ¦ 5^\circ C ¦ 5°
5 ¦ \text{5 cm} ¦ 5\,\mu\text{m} ¦ 5\frac{\text{km}}{\text{h}} ¦ 5 \text{ more apples} ¦ 5 \text{ times} ¦ 5个 ¦ €5
5 ¦ 5 pieces of pie ¦ 5\ \mathrm{kg\cdot m^{-3}} ¦ 5 {\rm cm} ¦ 5\text{ (cm)} ¦ 5 \text{ boys and girls} ¦ 5 men
5\text{ cm}^2 ¦ 5 ¦ 5 \text{ square centimeters} ¦ 5 \text{ sq. cm} ¦ 5\,\mathrm{cm^2} ¦ 5 cm²
60 \text{ mph} ¦ 60 \text{ miles per hour} ¦ 60 \text{ mi/h}
5 \text{ apples} ¦ 5 \text{ red apples} ¦ 5 \text{ apple}
3000000 ¦ 3\text{ million} ¦ \$3 \text{ million} ¦ 3 million people
52_8 ¦ 52_{8} ¦ 52 ¦ (52)_8
4:30 \text{ p.m.} ¦ 4:30 PM ¦ 4:30 ¦ 04:30\text{ pm}
n(n-1) ¦ n^2-n ¦ (n-1)n ¦ 2\binom{n}{2}
\pi r(r+1)^2 ¦ \pi(r+1)^2 r ¦ \pi r^3 + 2\pi r^2 + \pi r
x^2(x+1) ¦ x^3+x^2
d ¦ {d} ¦ 1d
d_1 d x ¦ x d_1 d
ad-bc ¦ da-cb ¦ -bc+ad
\frac{bd x}{2} ¦ \frac{xdb}{2}
2i ¦ (1+i)^2 ¦ 2\mathrm{i} ¦ \sqrt{-4} ¦ 2e^{i\pi/2}
2e - 1 ¦ -1+2e ¦ 2\mathrm{e} - 1
I_0 R^2 ¦ R^2 I_{0}
\frac{L_\odot}{M_{\text{sun}}} ¦ L_{\odot}/M_{sun}
\sin 2x ¦ 2\sin x\cos x ¦ sin(2x)
\lfloor n/2 \rfloor + 1 ¦ 1+\left\lfloor\frac n2\right\rfloor
1,-2 ¦ -2, 1 ¦ \{1,-2\} ¦ x=1 \text{ or } x=-2 ¦ 1 and -2 ¦ x_1=1; x_2=-2 ¦ (1,-2)
1,000, 2,000 ¦ 2000, 1000
1 \pm \sqrt{19} ¦ 1-\sqrt{19}, 1+\sqrt{19} ¦ x = 1 ± √19
\{1\pm\sqrt{5},-2\} ¦ -2, 1+\sqrt5, 1-\sqrt5
(2,251,252) ¦ (2, 251, 252) ¦ (a,b,c)=(2,251,252) ¦ a=2, b=251, c=252 ¦ \langle 2,251,252 \rangle
x=1, y=2 ¦ y=2, x=1 ¦ (1,2) ¦ 1, 2
(2,\infty) ¦ x>2 ¦ 2<x ¦ x\in(2,+\infty) ¦ \{x \mid x>2\} ¦ (2, ∞)
-1 < x \leq 2 ¦ (-1,2] ¦ 2 \ge x > -1 ¦ x \in (-1, 2]
(-\infty,0)\cup(0,\infty) ¦ (0,\infty)\cup(-\infty,0) ¦ x<0 \text{ or } x>0 ¦ \mathbb{R}\setminus\{0\}
|x|<1 ¦ (-1,1) ¦ -1<x<1
x\ne 1 ¦ x != 1 ¦ 1 \neq x
\log_2 3 ¦ \log_23 ¦ \frac{\operatorname{ln} 3}{\ln 2}
\max(a,b) ¦ max(b,a) ¦ \operatorname{max}(a, b)
\sec x ¦ sec(x)
\vec{a}+\mathbf{j} ¦ \mathbf j+\vec a
abc ¦ cba
2 mg ¦ 2gm
12 ¦ 12\,\text{o'clock} ¦ 12\,\text{\AA} ¦ 12\text{-year} ¦ 12 \text{ sec} ¦ 12 min
(1,2) ¦ (1;2)
\begin{pmatrix}a\\d\end{pmatrix} ¦ \begin{bmatrix}a\\ d\end{bmatrix}
\mathbb{R} ¦ (-\infty,\infty)
\emptyset ¦ \varnothing ¦ \{\}
y=2x+3 ¦ 2x-y+3=0 ¦ 2x+3 ¦ y = 3+2x ¦ 2y=4x+6
y=\frac1x ¦ xy=1
x+2y\le 3 ¦ 6 \ge 2x+4y
\frac{dx}{dt}=kx-a ¦ \frac{dx}{dt}+a=kx ¦ kx-a ¦ dx/dt=kx-a
\gamma^2(\gamma-1) ¦ \gamma^3-\gamma^2
(1,500, 2,500) ¦ (1500,2500)
x'+x=0 ¦ x^{\prime}=-x
\begin{pmatrix}1/2\\3\end{pmatrix} ¦ \begin{bmatrix} 0.5 \\ 3 \end{bmatrix} ¦ \frac12\begin{pmatrix}1\\6\end{pmatrix}
\text{(C)} ¦ C ¦ (C) ¦ \textbf{C} ¦ c ¦ \text{(C) } 12
\text{Yes} ¦ yes ¦ YES ¦ \text{Yes.}
\text{no solution} ¦ No solution
5 ¦ 5cm ¦ 5kg ¦ 5mph ¦ 5km/h ¦ 5cm^2 ¦ 5ml ¦ 5min ¦ 5lbs ¦ 5m/s ¦ 5\,\mathrm{H} ¦ \fbox{5} ¦ x = 2+3 = 5
5 ¦ 5 \text{ quarters} ¦ 5 roots ¦ 5 \text{ third graders} ¦ 5 \text{ apples are left} ¦ 5 \text{ feet below ground}
3\sqrt{2}cm ¦ \sqrt{18} ¦ 3\sqrt2 \text{ cm}
2km ¦ 2mk ¦ 2 k m
2e - 1 ¦ 2e-1
e^2-2e+1 ¦ (e-1)^2
\frac{3e+1}{2} ¦ \frac{1+3e}{2} ¦ \frac{3e + 1}{2}
2e-1 ¦ 0.2
0.05 ¦ 5\% \text{ increase} ¦ 5e-2
\$5 \text{ an hour} ¦ \$5 ¦ 5 \text{ dollars per hour}
3.33 ¦ x = \frac{10}{3} = 3.33
x=5, y=6 ¦ x=5 \quad y=6
1:2:3 ¦ 2:4:6 ¦ 0.5 : 1 : 1.5
03/04/2020 ¦ 3/4/2020
"""

WRONG = r"""
1e-05 ¦ e-5 ¦ 1e - 5 ¦ 10^{-6} ¦ 0 ¦ 1e5 ¦ -1e-5
3e8 ¦ 24e ¦ 3 ¦ 300000001 ¦ 3e^8
0.0000001 ¦ 0.0000004 ¦ 0.00000011 ¦ 0
\frac{1}{2^{70}} ¦ \frac{1}{2^{71}} ¦ 0 ¦ 0.000000
10^{-30}x ¦ 10^{-31}x ¦ 0
e^{-100} ¦ e^{-101} ¦ 0
(10^{-20}, 1) ¦ (10^{-21}, 1)
x=2^{-70} ¦ x=2^{-71}
2^{1009} ¦ 2^{1009}+1
\frac13 ¦ 0.33 ¦ 0.33333 ¦ 0.333334 ¦ 33\%
1 ¦ 1.0000001 ¦ 0.9999999 ¦ 1!! + 1 ¦ \frac{0}{0} ¦ \infty ¦ \pm 1
\pi ¦ 3.14 ¦ 3.14159 ¦ \frac{355}{113} ¦ 180^\circ
4,5 ¦ 45 ¦ 4.5 ¦ 4 ¦ 5
5 ¦ 2(3) ¦ 2 3 ¦ 5x ¦ 5m ¦ 5 m ¦ 5ab ¦ 5 abc ¦ 5\text{ x} ¦ 5\mathrm{i} ¦ 5\pi ¦ 5! ¦ x>5 ¦ x\ne5 ¦ 5^2 ¦ (5,5)
5 ¦ 5\text{ or 6} ¦ 6, 5 ¦ 5 \text{ or more} ¦ 5\text{ (or six)} ¦ 5 \text{ cm or 6 cm} ¦ 5\pm1 ¦ 5 \text{ to } 6
5 ¦ 5 \text{ thousand} ¦ 5 dozen ¦ 5\text{k} ¦ \$5\text{M} ¦ 5\text{ squared} ¦ 5\text{ and a half} ¦ 5\text{ tenths}
5 ¦ 5\text{ feet 3 inches} ¦ 5万 ¦ \text{not } 5 ¦ \text{at least } 5 ¦ 5\text{ cm}+1 ¦ 5\text{ halves} ¦ 5 \text{ pi}
5 ¦ 6 \text{ or } x=5 ¦ x=6, x=5 ¦ 6 \to 5 ¦ 6 \\ 5 ¦ 5 | 6 ¦ x < 6 \approx 5 ¦ 6 = 5
3\text{ million} ¦ 3 ¦ 3\text{ billion}
25\% ¦ 2500 ¦ 0.25\% ¦ 25\text{ cm} ¦ 2.5
5\text{ cm} ¦ 5\text{ m} ¦ 5\text{ cm}^2 ¦ 5\text{ cm/s} ¦ 5\% ¦ 500\%
\$5 ¦ 5\text{ cents} ¦ €5
5\text{ mW} ¦ 5\text{ MW}
20^\circ C ¦ 20^\circ F ¦ 20\text{ radians}
5\text{ apples} ¦ 5\text{ oranges}
52_8 ¦ 52_9 ¦ 42
4:30 \text{ p.m.} ¦ 4:30 \text{ a.m.} ¦ 2:15 \text{ p.m.}
2 mg ¦ 2
2m ¦ 2 ¦ 2M ¦ 2n
\frac{R}{r} ¦ 1 ¦ \frac{r}{R}
I^2 ¦ -1
\frac{dx}{dt}=kx ¦ \frac{dy}{dt}=kx ¦ \frac{dx}{dt}=2kx ¦ \frac{x}{t}=kx
n\text{ even} ¦ n ¦ n\text{ is odd}
I_0 ¦ I_1
\gamma ¦ \Gamma ¦ 0.577216
M_\odot ¦ M ¦ M_\oplus
f'(x) ¦ f(x)
f(2x) ¦ 2f(x)
|x| ¦ x
\sqrt{x^2} ¦ x
\lfloor\sqrt{n-1}\rfloor ¦ \lfloor\sqrt{n}\rfloor
|x-100| ¦ 100-x
\infty ¦ -\infty
1,2 ¦ 1 ¦ 1,2,3 ¦ 1,1 ¦ 12 ¦ (2,1)
1,1,2 ¦ 1,2,2
(1,2) ¦ (2,1) ¦ [1,2] ¦ (1,2] ¦ 2,1 ¦ \{1,2\} ¦ 1 \text{ or } 2 ¦ (1,2),(2,1)
(1,234) ¦ 1234
x=1, y=2 ¦ x=2, y=1 ¦ 2, 1 ¦ (2,1)
x=1,y=2 \text{ or } x=2,y=1 ¦ x=1,y=1 \text{ or } x=2,y=2
x=5 ¦ y=5 ¦ x>5 ¦ 5=5
x>2 ¦ x\ge2 ¦ x<2 ¦ y>2 ¦ 2 ¦ -x>-2
2x+y=1 ¦ 1 ¦ 2x-y=1 ¦ 0=0
(-\infty,1)\cup(2,\infty) ¦ (-\infty,1]\cup(2,\infty)
\begin{pmatrix}1\\2\end{pmatrix} ¦ \begin{pmatrix}2\\1\end{pmatrix} ¦ \begin{pmatrix}1&2\end{pmatrix}
\text{(C)} ¦ B ¦ \text{C or D} ¦ (C) (D) ¦ CD ¦ \text{(C), (D)}
\text{east} ¦ seat
BDAC ¦ ABCD
\mathbb{Z}_2 ¦ \mathbb{Z}_3 ¦ \mathbb{Z}
5 ¦ 5nm ¦ 5eV ¦ 5\text{ twelfths} ¦ 5\text{ grand} ¦ 5\text{ times x} ¦ 5\text{ over n} ¦ 5\text{ is wrong}
5 ¦ 5\text{ quarters of an hour} ¦ x=6=5 ¦ 4=x=5 ¦ \frac12=5 ¦ x=6 \quad x=5 ¦ x=6 \\ x=5
5cm ¦ 5mm ¦ 5cm^2
\frac{1}{3}ml^2 ¦ \frac13
2 ¦ 2mgs ¦ 2 ml^2
5\text{ quarters} ¦ 5\text{ dimes}
\$5\text{ profit} ¦ \$5\text{ loss}
2e-1 ¦ -1+2e
A ¦ (A) B ¦ (A) 5 (B) 6 ¦ (A) \text{ is wrong}
1:2:3 ¦ 1:3:2 ¦ 1:6:1 ¦ 1:6 ¦ \frac16 ¦ 0:0:0
2020-01-02 ¦ 2020-02-01 ¦ 2017
"""


@pytest.mark.parametrize(("gold", "answer"), pairs(RIGHT))
def test_another_spelling_is_right(gold, answer):
    assert grade(answer, [gold]) == {"score": 1}


@pytest.mark.parametrize(("gold", "answer"), pairs(WRONG))
def test_a_near_miss_is_wrong(gold, answer):
    result = grade(answer, [gold])
    assert result["score"] == 0 and "comparison_error" not in result
