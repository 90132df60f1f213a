"""Training values in logs of any format.

A line is reduced to its *shape*, with every digit made a 0, because a log has millions of lines and few shapes. Once
for each shape, `fields` finds the numbers, `labels` names them, `layouts` and `tables` put them together into readings,
and `shapes` remembers the result. `interpreter` then reads each line's digits in the light of the lines before it.
"""
