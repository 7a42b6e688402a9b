"""State that is kept between steps: delayed and auto scaling, error feedback and noise."""
