"""The parts of the judgement on a quiet job: its pace, its activity, who is to blame, and how to say it."""
