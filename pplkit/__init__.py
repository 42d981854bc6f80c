from pplkit.errors import *
from pplkit.methods.advi import advi
from pplkit.methods.cavi import cavi
from pplkit.methods.exact import exact
from pplkit.methods.gibbs import gibbs
from pplkit.methods.laplace import laplace, find_map
from pplkit.methods.nuts import nuts
from pplkit.workflow.fit import fit
