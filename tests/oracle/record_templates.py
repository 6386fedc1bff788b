"""Records in templates.json what jinja2, as transformers sets it up, makes of each construct that kvpress supports."""

import json
from pathlib import Path

from transformers.utils.chat_template_utils import _compile_jinja_template

MESSAGES = [
    {"role": "system", "content": " Be brief. é北\n"},
    {"role": "user", "content": 'it\'s "<b>" & more'},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nHello"},
    {"role": "user", "content": "Why?"},
]

# One template a line, with ⏎ for a line break.
TEMPLATES = r"""
{% macro t(m, l='[', r=l ~ ']') %}{{ l }}{{ m.role }}{{ r }}{% endmacro %}{{ t(messages[0]) }}{{ t(r='>', m=messages[1]) }}{{ t({}, x) }}
{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(60) | length }}{{ f(2) + '!' }}{{ f is defined }}
{% set x = 1 %}{% macro f() %}{{ x }}{{ m }}{% set x = 7 %}{% endmacro %}{% for m in 'a' %}{% set x = 2 %}{{ f() }}{% endfor %}{% set x = 3 %}{{ f() }}{{ x }}
{% macro add(n) %}{% set n.sum = n.sum + 1 %}{% endmacro %}{% set n = namespace(sum=0) %}{{ add(n) }}{{ add(n) }}{{ n.sum }}{{ n['sum'] }}
{% macro a() %}{{ b() }}{% endmacro %}{% macro b() %}b{% endmacro %}{% macro run(f) %}{{ f() }}{% endmacro %}{{ run(a) }}
{% macro f(a) %}{{ a }}{{ varargs }}{{ kwargs }}{% endmacro %}{{ f(1, 2, k=3) }}{{ f(*[4, 5], **{'z': 6}) }}
{% macro f(a) %}{% endmacro %}{{ f(1, 2) }}
{% macro f(a) %}{% endmacro %}{{ f(b=2) }}
{% for m in messages %}{% macro f() %}{{ loop.index }}{{ m.role[0] }}{% endmacro %}{{ f() }}{% endfor %}{{ f is defined }}
{% set t %}⏎  a {{ 1 }}{% set y = 2 %}⏎{% endset %}[{{ t }}{{ y }}]{% set u | trim | upper %} b {% endset %}{{ u }}
{% set n = namespace() %}{% set n.t %}x{% endset %}{{ n.t }}{% for i in range(3) %}{% set t %}a{% if i == 1 %}{% continue %}{% endif %}{% endset %}{{ i }}{{ t }}{% endfor %}
{% filter upper %}a{{ 'b' }}{% endfilter %}{% set a = 1 %}{% with a = 2, b = a %}{{ a }}{{ b }}{% endwith %}{{ a }}
{% generation %}{% set x = 1 %}g{% endgeneration %}{{ x }}
a⏎  {% raw %}⏎{{ x }} {% if %}⏎  {% endraw %}⏎b {%- raw -%} c {%- endraw -%} d{# e +#}⏎f
{{ "they're mc-coy's 2nd (try)".title() }}|{{ "they're mc-coy's 2ND (try)" | title }}|{{ 'éA b'.capitalize() }}
{{ tools | selectattr('a') | list }}{{ tools | map(attribute='a') | join }}{{ tools | reject | list }}{{ none | trim }}{{ none | default('d') }}{{ none | tojson }}{{ none | int }}
{{ none | length }}
{{ none | list }}
{{ 'yes' if messages | selectattr('role', 'eq', 'tool') else 'no' }}{{ (messages | select)[0] is defined }}{{ [] | map('trim') is sequence }}
{% set n = namespace(done=false) %}{% for m in messages if not n.done %}{{ m.role }}{% set n.done = m.role == 'user' %}{% endfor %}
{% for m in messages if m.role != 'system' %}{{ loop.revindex }}{{ loop.last }}{{ loop.nextitem.role if not loop.last }}{{ loop.cycle('a', 'b') }}{{ loop.changed(m.role[0] < 'z') }}{% endfor %}
{% for m in messages %}{% break %}{% else %}else{% endfor %}{% for a, (b, c) in [(1, 'xy')] %}{{ c }}{{ b }}{{ a }}{% endfor %}{% set p, q = 1, 2 %}{{ q, p }}
{% break %}
{{ 1 < 2 < 3 }}{{ 3 > 2 > 1 }}{{ 1 == 1 == 2 }}{{ [1, 2] < [1, 3] }}{{ 1 == 1.0 }}{{ (1,) == [1] }}{{ 2 if false else 3 if true }}
{{ 7 / 2 }} {{ 4 / 2 }} {{ 2 ** 10 }} {{ 2 ** -1 }} {{ -7.5 // 2 }} {{ 7 % -3 }} {{ 0.1 + 0.2 }} {{ 1e16 }} {{ 1.5e-5 }} {{ 1_000 }} {{ -2 | abs }} {{ 3000000000 * 3 }}
{{ '12' | int }}{{ ' 3.9 ' | int }}{{ 'x' | int(5) }}{{ '2' | float }}{{ 'x' | float }}{{ true | int }}{{ true is number }}{{ true is integer }}{{ 1.0 is float }}
{{ [(1, 'a'), ('b',), ()] }}{{ {1: none, 'k': [true], 1.0: 2} }}{{ messages }}{{ ['\t\r\x01\xa0\u200b\\', x] }}{{ '\101\a\q\é' }}
{{ '<' + messages[1].content | safe }}{{ '<' ~ messages[1].content | safe }}{{ ('<' | safe | trim) + '>' }}{{ '<&' | e | e }}{{ ('a b' | safe).split()[0] + '<' }}
{{ messages[0] | tojson(ensure_ascii=true) }}{{ {'b': 1.5, 'a': [(), {}]} | tojson(sort_keys=true, separators=(',', ':')) }}{{ {1: '👩\b\x7f'} | tojson(true, '\t') }}{{ [[1]] | tojson(indent=0) }}
{{ x | tojson }}
{{ {'a': 1}.items is defined }}{{ {'items': 1}['items'] }}{{ {'a': 1}.pop is defined }}{{ 'a'.title is defined }}{{ 'a'.text is defined }}{{ none.a is defined }}{{ [[5]].0.0 }}
{{ [].append(1) }}
{{ {'a': 1}.get('b', x) }}{{ {'a': none}.get('a', 2) }}{{ {'a': 1}.items() | list }}{{ {'a': 1}.values() | first }}{{ dict({'a': 1}, b=2) }}{{ dict([('c', 3)]) }}{{ 'a' in {'a': 1}.keys() }}
{{ {'b': 1, 'A': 3, 'c': 2} | dictsort }}{{ {'b': 1, 'A': 3} | dictsort(by='value', reverse=true) }}{{ ['b', 'A', 'a', 'B'] | sort }}{{ ['b', 'A', 'a', 'B'] | sort(true) }}{{ ['b', 'A', 'a', 'B'] | unique | list }}
{{ messages | sort(attribute='role,content') | map(attribute='content.0') | list }}{{ [3, 1, 2] | min }}{{ ['a', 'B'] | max }}{{ [1, 2] | sum }}{{ [] | first }}{{ [1, 2] | reverse | list }}{{ 'aé' | reverse }}
{{ messages | map(attribute='role') | map('replace', 's', 'z') | join('/') }}{{ messages | join(attribute='role') }}{{ messages | map(attribute='x', default=1) | list }}{{ range(9) | select('divisibleby', 4) | reject('gt', 7) | list }}
{{ x is sameas false }}{{ 0 is sameas false }}{{ false is sameas false }}{{ 'a' is in ['a'] }}{{ 'user' is eq messages[1].role }}{{ namespace() is mapping }}{{ x is sequence }}
{{ 'a⏎⏎b⏎' | indent(2) }}|{{ 'a⏎⏎b' | indent('> ', true, true) }}|{{ 'a\r\nb\x0bc\n'.splitlines() }}{{ 'a\nb'.splitlines(true) }}
{{ ' a\u3000b\x1cc '.split() }}{{ ' a b c '.split(none, 1) }}{{ ' a b c '.rsplit(none, 1) }}{{ 'aé,b,c'.rsplit(',', 1) }}{{ 'aaa'.rsplit('aa') }}{{ 'a=b=c'.partition('=') }}{{ 'a=b=c'.rpartition('=') }}{{ 'a'.rpartition('=') }}
{{ 'éabab'.find('b') }}{{ 'éabab'.rfind('ab') }}{{ 'a'.find('x') }}{{ 'aaa'.count('aa') }}{{ 'ab'.removeprefix('a') }}{{ 'ab'.removesuffix('x') }}{{ ' \n'.isspace() }}{{ [1, 2].index(2) }}{{ 'xay' | trim('xy') }}{{ 121 | replace(1, 3, 1) }}
{{ '%s and %d%%' % ('a', 2) }}{{ '%r' % 'a' }}{{ '%s' | format([1]) }}{{ '{} {{{}}}'.format(1, 'b') }}{{ '{1}{i:d}'.format(1, 2, i=3) }}
{{ 'aéb北c'[::-2] }}{{ 'aéb'[-9:2] }}{{ [1, 2, 3][5:] }}{{ (1, 2, 3)[1:] }}{{ [1, 2, 3][2:0:-9] }}{{ [0] * 2 }}{{ 2 * 'ab' }}{{ range(1, 8, 3) | list }}{{ range(3, 3) | list }}{{ range(3, -2, -2) | list }}
{{ 'a' + 1 }}
{{ x.y }}
"""


def rendered(source):
    """None where jinja2 refuses it."""
    try:
        return _compile_jinja_template(source).render(messages=MESSAGES, tools=None)
    except Exception:
        return None


if __name__ == "__main__":
    sources = [line.replace("⏎", "\n") for line in TEMPLATES.strip().split("\n")]
    templates = [{"source": source, "rendered": rendered(source)} for source in sources]
    recorded = json.dumps({"messages": MESSAGES, "templates": templates}, separators=(",", ":"))
    Path(__file__).with_name("templates.json").write_text(recorded + "\n")
