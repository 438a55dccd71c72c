"""An environment and a reward as TRL's `environment_factory` takes them."""


class Cupboard:
    def reset(self, **row):
        self.wanted, self.opened = row["wanted"], []
        return " Find the cup."

    def look(self, key: str) -> str:
        """Opens a door.

        Args:
            key: The door's letter.
        """
        self.opened.append(key)
        return "cup" if key == self.wanted else "dust"

    def get_reward(self):
        return float(self.wanted in self.opened)


def few_doors(environments, **kwargs):
    return [-0.125 * len(environment.opened) for environment in environments]
